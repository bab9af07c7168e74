"""Keeps the real workers in the test's own process, where a run takes a second and a fault can be timed exactly.

The tests in tests/flows/test_processes.py and test_chaos.py run the same flow on Ray.
"""

import os
import pickle
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

from gpu.cluster import reservation
from gpu.cluster.actor import WorkerActor
from gpu.cluster.client import Ticket, WorkerLost
from gpu.preflight import preflight, probe
from gpu.scorers.worker import ScoringWorker
from tests.support.parts import CPU


class Killed(BaseException):
    """Ends the flow as a signal would."""


class Inline:
    def __init__(self):
        self.calls, self.reservations, self.is_reserved, self._faults = [], 0, False, []
        self.saves_are_prompt = True
        """A save is written by the end of its step, so that tests know which checkpoints there are."""

    def before(self, method, action, *, call=1):
        """Runs `action(worker_name)` ahead of that call of the method, counted from now."""
        self._faults.append((method, self.count(method) + call, action))

    def kill_flow(self, method, *, call=1):
        self.before(method, lambda _: _raise(Killed()), call=call)

    def kill_worker(self, method, *, call=1):
        self.before(method, lambda name: _raise(WorkerLost(name, "has died.")), call=call)

    def count(self, method):
        return self.calls.count(method)

    def _called(self, name, method):
        self.calls.append(method)
        for wanted, number, action in list(self._faults):
            if (wanted, number) == (method, self.count(method)):
                self._faults.remove((wanted, number, action))
                action(name)


def _raise(error):
    raise error


def install(monkeypatch):
    inline = Inline()

    class Cluster:
        def __init__(self, setup, log):
            self._folder, self._hosts = tempfile.TemporaryDirectory(), {}
            self.scratch = Path(self._folder.name)
            inline.reservations, inline.is_reserved = inline.reservations + 1, True

        def spawn(self, spawns):
            for spawn in spawns:
                spawn.log.write_text(f"output of {spawn.worker}\n")
                self._hosts[spawn.worker] = WorkerActor()
            return [("this-host", os.getpid())] * len(spawns)

        def submit(self, calls, *, lane=None):
            ticket = Ticket(list(calls))
            for name, (method, arguments) in calls.items():
                inline._called(name, method)
                call = partial(self._call, ticket, name, pickle.dumps((method, arguments)))
                is_late = lane == "saving" and not inline.saves_are_prompt
                if is_late or method in ("send_weights", "receive_weights"):  # The two ends wait for each other.
                    threading.Thread(target=call, daemon=True).start()
                else:
                    call()
            return ticket

        def _call(self, ticket, name, payload):
            ticket.replies[name] = self._hosts[name].call(payload)

        def results(self, ticket):
            return None if ticket.awaited else {name: pickle.loads(reply) for name, reply in ticket.replies.items()}

        def receive(self):
            time.sleep(0.001)

        def require_life(self, ticket):
            pass

        def stop(self, pids):
            for worker in pids:
                held = getattr(self._hosts.pop(worker), "_object", None)
                if isinstance(held, ScoringWorker):
                    held.close()
                elif held:
                    held.abort_refit()
                if engine := getattr(held, "_engine", None):
                    engine.environments.close()
                if saver := getattr(held, "_saver", None):  # A thread cannot be killed as its process would be.
                    saver.shutdown()

        def close(self):
            self.stop(list(self._hosts))
            self._folder.cleanup()
            inline.is_reserved = False

    monkeypatch.setattr(reservation, "Cluster", Cluster)
    # This process is pytest's. If it never gave freed memory back, later tests with large models would run out.
    monkeypatch.setattr("gpu.workers.model_worker.keep_freed_memory", lambda: None)
    probe_inline(monkeypatch)
    return inline


def probe_inline(monkeypatch):
    monkeypatch.setattr(probe, "find_hardware", lambda: CPU)
    monkeypatch.setattr(preflight, "_probe", lambda inputs: probe.survey(pickle.loads(pickle.dumps(inputs))))
