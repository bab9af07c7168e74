"""Keeps the real workers in the test's own process, where a run takes a second and a fault can be timed exactly.

The tests in tests/flows/test_processes.py and test_chaos.py run the same flow on Ray.
"""

import os
import pickle
import tempfile
from pathlib import Path

from gpu import crew, preflight, probe
from gpu.cluster.actor import Host
from gpu.cluster.local import WorkerLost
from gpu.scorers.scorer import Scorer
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
        def __init__(self, gpus, log, silence_seconds):
            self._folder, self._hosts = tempfile.TemporaryDirectory(), {}
            self.scratch = Path(self._folder.name)
            inline.reservations, inline.is_reserved = inline.reservations + 1, True

        def spawn(self, gpus, logs, workdir, env):
            for name in gpus:
                (logs / f"{name}.log").write_text(f"output of {name}\n")
                self._hosts[name] = Host()
            return dict.fromkeys(gpus, ("this-host", os.getpid()))

        def call(self, calls, seconds):
            results = []
            for name, call in calls.items():
                inline._called(name, call[0])
                if call[0] == "finished_save" and inline.saves_are_prompt:
                    call = ("finished_save", (True,))
                results.append(pickle.loads(self._hosts[name].call(pickle.dumps(call))))
            return results

        def stop(self, worker, pid):
            held = getattr(self._hosts.pop(worker), "_object", None)
            if isinstance(held, Scorer):
                held.close()
            if saver := getattr(held, "_saver", None):  # A thread cannot be killed as its process would be.
                saver.shutdown()

        def close(self):
            for worker in list(self._hosts):
                self.stop(worker, None)
            self._folder.cleanup()
            inline.is_reserved = False

    monkeypatch.setattr(crew, "LocalCluster", Cluster)
    probe_inline(monkeypatch)
    return inline


def probe_inline(monkeypatch):
    monkeypatch.setattr(probe, "find_hardware", lambda: CPU)
    monkeypatch.setattr(preflight, "_probe", lambda inputs: probe.survey(pickle.loads(pickle.dumps(inputs))))
