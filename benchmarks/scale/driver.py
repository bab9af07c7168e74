"""The real driver, on a stand-in for Ray whose actors are objects in this process."""

import os
import pickle
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from unittest import mock

from benchmarks.scale.workers import StandIn
from gpu.cluster.actor import WorkerActor
from gpu.cluster.messages import NodeReport
from gpu.workers import builders

_SHARED = ThreadPoolExecutor(1)


class _Actor:
    def __init__(self):
        self._actor, self._own_thread = WorkerActor(), None
        self.set_up = SimpleNamespace(remote=self._set_up)
        self.call = SimpleNamespace(remote=self._call, options=lambda **_: SimpleNamespace(remote=self._call_now))
        self.ping = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda: True))

    def _set_up(self, message):
        spawn = pickle.loads(message)
        if spawn.worker.startswith("scorer"):  # A real one, whose poll waits for its reward processes.
            self._own_thread = ThreadPoolExecutor(1)
        return _done(pickle.dumps((spawn.node, os.getpid())))

    def _call(self, payload):
        return SimpleNamespace(future=partial((self._own_thread or _SHARED).submit, self._actor.call, payload))

    def _call_now(self, payload):
        return _done(self._actor.call(payload))


def _done(result):
    future = Future()
    future.set_result(result)
    return SimpleNamespace(future=lambda: future)


def main(nodes, gpus_per_node, descriptor):
    ray = sys.modules["ray"] = mock.MagicMock()
    for name in (
        "util",
        "util.scheduling_strategies",
        "util.placement_group",
        "_private",
        "_private.state",
        "exceptions",
    ):
        sys.modules[f"ray.{name}"] = ray
    from gpu.cluster import driver, ray_nodes

    ray.nodes, ray.wait, ray.kill = list, lambda refs, timeout: (refs, []), id
    ray.remote = lambda **_: lambda _class: SimpleNamespace(options=lambda **_: SimpleNamespace(remote=_Actor))
    reports = [NodeReport(f"n{n}", f"n{n}", "127.0.0.1", gpus_per_node, 1, None, "", []) for n in range(nodes)]
    ray_nodes.inspect, ray_nodes.on, ray_nodes.kill = lambda _: reports, lambda _: {}, lambda *_: None
    ray_nodes.reserve = lambda message: (None, {node: [*map(str, range(n))] for node, n in message.counts.items()})
    builders.model_worker = StandIn
    driver.main(descriptor)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
