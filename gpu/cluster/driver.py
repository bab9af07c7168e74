"""The process that owns the connection to Ray and the actors, and calls them for the flow.

Ray ends its driver when the cluster dies, takes over its SIGTERM handler, and hands its working folder to every
actor. So the driver is this process, which the flow can replace, and never the flow's own.
"""

import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn, get_args

import ray

from gpu.cluster import ray_nodes
from gpu.cluster.actor import WorkerActor
from gpu.cluster.heartbeat import BEAT_SECONDS, DRIVER, beat, heartbeat_file
from gpu.cluster.messages import Call, Inspect, Lane, Reply, Reserve, Setup, Shutdown, Spawn, Stop
from gpu.cluster.ray_start import OBJECT_STORE_BYTES, start_head
from gpu.cluster.srun import Srun
from gpu.processes.supervisor import kill_tree

_PINGS_IN_A_SILENCE = 12


class _Driver:
    def __init__(self, connection: Connection, setup: Setup) -> None:
        self._connection, self._setup = connection, setup
        self._outbox: SimpleQueue[Reply | Shutdown] = SimpleQueue()
        self._sender = threading.Thread(target=self._empty_outbox, daemon=True)
        self._sender.start()
        self._actors: dict[str, tuple[Any, str | None]] = {}
        self._launcher: Srun | None = None
        self._nodes: set[str] = set()
        self._reservation: Any = None

    def connect(self) -> None:
        setup, quiet = self._setup, {"log_to_driver": False}
        try:
            if setup.kind == "local":
                resources = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": OBJECT_STORE_BYTES}
                ray.init(address="local", include_dashboard=False, **resources, **quiet)
                self._nodes = {node["NodeID"] for node in ray.nodes()}
            elif setup.kind == "ray":
                ray.init(address=setup.address or os.environ.get("RAY_ADDRESS") or "auto", **quiet)
            else:
                assert setup.address
                head = start_head(setup.address, setup.ports)
                self._launcher = Srun([*setup.launcher, head], os.environ | setup.launcher_env)
                ray.init(address=head, _node_ip_address=setup.address, **quiet)
        except Exception as error:
            traceback.print_exc()
            if "Version mismatch" in str(error):
                advice = "Install the cluster's versions of Ray and Python beside grpoflow."
                self._give_up(f"{' '.join(str(error).split())}. {advice}", is_permanent=True)
            self._give_up(f"Ray cannot be reached or started: {str(error).partition(chr(10))[0]}")
        threading.Thread(target=self._watch, daemon=True).start()

    def serve(self) -> None:
        # The heartbeat has a thread of its own, so that a worker answers while it is busy in a call.
        actors = ray.remote(num_cpus=0, concurrency_groups=dict.fromkeys(("heartbeat", *get_args(Lane)), 1))(
            WorkerActor
        )
        while True:
            request, message = self._connection.recv()
            match message:
                case Inspect():
                    self._in_thread(request, partial(ray_nodes.inspect, message))
                case Reserve():
                    self._in_thread(request, partial(self._reserve, message))
                case Spawn():
                    options = ray_nodes.on(message.node) | {"runtime_env": self._setup.runtime_env or None}
                    actor = actors.options(**options).remote()
                    self._actors[message.worker] = actor, message.node
                    self._answer(request, actor.set_up.remote(pickle.dumps(message)))
                case Call():
                    for number, worker in enumerate(message.workers, request):
                        call = self._actors[worker][0].call
                        call = call.options(concurrency_group=message.lane) if message.lane else call
                        self._answer(number, call.remote(message.payload))
                case Stop():
                    actor, node = self._actors.pop(message.worker)
                    ray.kill(actor)
                    # That only asks, and a frozen process does not listen.
                    kill = partial(ray_nodes.kill, node) if node else kill_tree
                    self._in_thread(request, partial(kill, message.pid))

    def _reserve(self, message: Reserve) -> dict[str, list[str]] | None:
        self._reservation, gpus = ray_nodes.reserve(message)
        self._nodes = set(gpus or ())
        return gpus

    def _in_thread(self, request: int, work: Callable[[], object]) -> None:
        def answer() -> None:
            try:
                self._send(Reply(request, pickle.dumps(work())))
            except Exception as error:
                traceback.print_exc()
                self._give_up(f"Ray has failed: {str(error).partition(chr(10))[0]}")

        threading.Thread(target=answer, daemon=True).start()

    def _answer(self, request: int, result: Any) -> None:
        result.future().add_done_callback(partial(self._relay, request, result))

    def _relay(self, request: int, kept_alive: Any, outcome: Future[bytes]) -> None:
        error = outcome.exception()
        self._send(Reply(request, None, str(error)) if error else Reply(request, outcome.result()))

    def _send(self, reply: Reply | Shutdown) -> None:
        """It must not wait. The flow reads no replies while it sends to hundreds of ranks, so both would be stuck."""
        self._outbox.put(reply)

    def _empty_outbox(self) -> None:
        while True:
            self._connection.send(reply := self._outbox.get())
            if isinstance(reply, Shutdown):
                return

    def _give_up(self, reason: str, node: str | None = None, *, is_permanent: bool = False) -> NoReturn:
        self._send(Shutdown(reason, node, is_permanent))
        self._sender.join(self._setup.silence_seconds)
        os._exit(1)

    def _watch(self) -> None:
        """A frozen Ray leaves this thread waiting, which the flow hears as silence."""
        pings: dict[str, Any] = {}
        try:
            while True:
                for node in ray.nodes():
                    if node["NodeID"] in self._nodes and not node["Alive"]:
                        self._give_up(f"The node {ray_nodes.name_of(node)} is lost.", node["NodeID"])
                if self._launcher and (failure := self._launcher.failure()):
                    self._give_up(failure)
                beat(heartbeat_file(Path(), DRIVER))
                pings = {name: self._ping(name, actor, pings.get(name)) for name, (actor, _) in [*self._actors.items()]}
                time.sleep(min(max(self._setup.silence_seconds / _PINGS_IN_A_SILENCE, BEAT_SECONDS), 2))
        finally:
            os._exit(1)

    @staticmethod
    def _ping(worker: str, actor: Any, earlier: Any) -> Any:
        if earlier is not None:
            if not ray.wait([earlier], timeout=0)[0]:
                return earlier
            beat(heartbeat_file(Path(), worker))  # If the answer is its death, its call will say so.
        return actor.ping.options(concurrency_group="heartbeat").remote()


def main(descriptor: int) -> None:
    connection = Connection(descriptor)
    try:
        driver = _Driver(connection, connection.recv())
        driver.connect()
        driver.serve()
    except (EOFError, ConnectionError):
        # With that, the supervisor ends every Ray process that we started, more surely than `ray.shutdown`.
        os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
