"""Workers as real processes that talk over gloo, forked from one that has imported the libraries already.

It stands in for Ray only, whose actors would each take many seconds to import them. The flow's own client is used.
"""

import multiprocessing
import os
import pickle
import queue
import shutil
import sys
import threading
from contextlib import suppress
from multiprocessing import forkserver
from typing import get_args
from unittest import mock

from gpu.cluster import client, reservation
from gpu.cluster.actor import WorkerActor
from gpu.cluster.heartbeat import DRIVER, beat, heartbeat_file
from gpu.cluster.messages import Call, Lane, Reply, Spawn
from gpu.processes.supervisor import kill_tree
from tests.support.inline_cluster import probe_inline

CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED = ["tests.support.preloaded"]


def start_fork_server(env):
    CONTEXT.set_forkserver_preload(PRELOADED)
    with mock.patch.dict(os.environ, env | {"OMP_NUM_THREADS": "1"}):
        forkserver.ensure_running()


def _work(connection, spawn):
    sys.path += os.environ["PYTHONPATH"].split(os.pathsep)
    host = WorkerActor()
    request, message = spawn
    connection.send(Reply(request, host.set_up(pickle.dumps(message))))
    lanes, sending = {lane: queue.SimpleQueue() for lane in (None, *get_args(Lane))}, threading.Lock()

    def serve(lane):
        while True:
            request, message = lanes[lane].get()
            reply = Reply(request, host.call(message.payload))
            with sending:
                connection.send(reply)

    def receive():
        with suppress(EOFError):
            while True:
                request, message = connection.recv()
                lanes[message.lane].put((request, message))
        os._exit(0)

    threading.Thread(target=receive, daemon=True).start()
    for lane in get_args(Lane):
        threading.Thread(target=serve, args=[lane], daemon=True).start()
    serve(None)


class _Driver:
    """Takes the place of the driver process, at the other end of the client's socket."""

    def __init__(self, command, *, env, log, scratch, pass_fds):
        self._flow, self._scratch = client.Connection(os.dup(pass_fds[0])), scratch
        self._workers, self._sending = {}, threading.Lock()
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(EOFError, OSError):
            self._flow.recv()
            while True:
                for name in (DRIVER, *self._workers):
                    beat(heartbeat_file(self._scratch, name))
                if self._flow.poll(0.5):
                    self._handle(*self._flow.recv())

    def _handle(self, request, message):
        if isinstance(message, Spawn):
            ours, theirs = CONTEXT.Pipe()
            message.env["OMP_NUM_THREADS"] = "1"
            process = CONTEXT.Process(target=_work, args=(theirs, (request, message)))
            process.start()
            theirs.close()
            self._workers[message.worker] = worker = process, ours, [request], threading.Event()
            threading.Thread(target=self._relay, args=worker[1:], daemon=True).start()
        elif isinstance(message, Call):
            for number, name in enumerate(message.workers, request):
                _, connection, unanswered, is_dead = self._workers[name]
                unanswered.append(number)
                with suppress(OSError):
                    connection.send((number, message))
                if is_dead.is_set():
                    self._send(Reply(number, None))
        else:
            kill_tree(self._workers.pop(message.worker)[0].pid)
            self._send(Reply(request, pickle.dumps(None)))

    def _relay(self, connection, unanswered, is_dead):
        with suppress(EOFError, OSError):
            while True:
                reply = connection.recv()
                unanswered.remove(reply.request)
                self._send(reply)
        is_dead.set()
        for request in list(unanswered):
            self._send(Reply(request, None))

    def _send(self, reply):
        with self._sending, suppress(OSError):
            self._flow.send(reply)

    def close(self):
        for process, *_ in list(self._workers.values()):
            kill_tree(process.pid)
        shutil.rmtree(self._scratch, ignore_errors=True)


class Forked:
    def __init__(self):
        self.calls, self._faults = [], []

    def before(self, method, action, *, call=1):
        """Runs `action()` ahead of that call of the method on a group of workers, counted from now."""
        self._faults.append((method, self.calls.count(method) + call, action))


def install(monkeypatch, env):
    forked = Forked()

    class Cluster(client.Cluster):
        def submit(self, calls, **options):
            forked.calls.append(method := next(iter(calls.values()))[0])
            forked.called = list(calls)
            for wanted, number, action in forked._faults:
                if (wanted, number) == (method, forked.calls.count(method)):
                    action()
            return super().submit(calls, **options)

    start_fork_server(env)
    monkeypatch.setattr(client, "Supervised", _Driver)
    monkeypatch.setattr(reservation, "Cluster", Cluster)
    probe_inline(monkeypatch)
    # vLLM is imported only where it has its plugin. Its own tests cover this check.
    monkeypatch.setitem(sys.modules, "gpu.generators.vllm_settings", mock.Mock(require_accepted=lambda *_: None))
    return forked
