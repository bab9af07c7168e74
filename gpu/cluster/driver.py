"""The process that owns the Ray cluster and its actors, and calls them for the flow.

Ray ends its driver when the cluster dies, takes over its SIGTERM handler, and hands its working folder to every
actor. So the driver is this process, which the flow can replace, and never the flow's own.
"""

import os
import pickle
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from gpu.cluster.actor import Host
from gpu.cluster.messages import Call, Reply, Spawn, Stop
from gpu.cluster.pulse import BEAT_SECONDS, beat
from gpu.tether import kill_tree

# Only small messages pass through it, and Ray's default is a third of the machine's memory.
_OBJECT_STORE_BYTES = 2**30


class _Driver:
    def __init__(self, connection: Connection, gpus: int) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._actors: dict[str, Any] = {}
        self._gpu_bundle = PlacementGroupSchedulingStrategy(placement_group([{"GPU": gpus}])) if gpus else None

    def serve(self) -> None:
        while True:
            request, message = self._connection.recv()
            match message:
                case Spawn():
                    strategy = self._gpu_bundle if message.gpus else None
                    actor = ray.remote(Host).options(num_cpus=0, num_gpus=message.gpus, scheduling_strategy=strategy)
                    self._actors[message.worker] = actor.remote()
                    self._answer(request, self._actors[message.worker].settle_in.remote(message))
                case Call():
                    self._answer(request, self._actors[message.worker].call.remote(message.payload))
                case Stop():
                    ray.kill(self._actors.pop(message.worker))
                    if message.pid:  # `ray.kill` only asks, and a frozen process does not listen.
                        kill_tree(message.pid)
                    self._send(Reply(request, pickle.dumps(None)))

    def _answer(self, request: int, result: Any) -> None:
        result.future().add_done_callback(partial(self._relay, request, result))

    def _relay(self, request: int, kept_alive: Any, outcome: Future[bytes]) -> None:
        error = outcome.exception()
        self._send(Reply(request, None, str(error)) if error else Reply(request, outcome.result()))

    def _send(self, reply: Reply) -> None:
        with self._sending:
            self._connection.send(reply)


def _beat_while_ray_lives(pulse: Path) -> None:
    """A frozen Ray leaves this thread waiting, which the flow hears as silence."""
    try:
        while all(node["Alive"] for node in ray.nodes()):
            beat(pulse)
            time.sleep(BEAT_SECONDS)
    finally:
        os._exit(1)


def main(descriptor: int, gpus: int, pulse: Path) -> None:
    ray.init(
        address="local",
        num_cpus=1,
        num_gpus=gpus,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
    )
    threading.Thread(target=_beat_while_ray_lives, args=(pulse,), daemon=True).start()
    try:
        _Driver(Connection(descriptor), gpus).serve()
    except EOFError:
        # With that, the supervisor ends every Ray process, faster and more surely than `ray.shutdown`.
        os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
