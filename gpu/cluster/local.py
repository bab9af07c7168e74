"""A Ray cluster on this machine, as the flow's process sees it. No wait here is without a limit."""

import itertools
import pickle
import secrets
import site
import socket
import struct
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpu.cluster.messages import Call, Reply, Spawn, Stop
from gpu.cluster.pulse import BEAT_SECONDS, PulseWatch
from gpu.environment import child_environment, python_module
from gpu.tether import Tethered

_START_SECONDS = 90.0
# Ray puts sockets some 70 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMP_FOLDER = 18


class ClusterLost(Exception):
    """Ray has died or frozen, and every worker with it."""


class WorkerLost(Exception):
    def __init__(self, worker: str, what_happened: str) -> None:
        super().__init__(f"The worker {worker} {what_happened}")
        self.worker = worker


class OutOfTime(WorkerLost):
    """The worker is alive, and its call has not returned."""


class LocalCluster:
    def __init__(self, gpus: int, log: Path, silence_seconds: float) -> None:
        usual = tempfile.gettempdir()
        self.scratch = Path(
            tempfile.mkdtemp(prefix="grpo-", dir=usual if len(usual) <= _LONGEST_TEMP_FOLDER else "/tmp")
        )
        self._log, self._silence_limit = log, silence_seconds
        self._requests = itertools.count()
        self._watches: dict[str, PulseWatch] = {}
        self._driver_watch, self._is_up = PulseWatch(self.scratch / "driver.pulse"), False
        # Unless this file is in its home, Ray asks cloud metadata addresses which cloud it is on.
        (self.scratch / "ray_bootstrap_config.yaml").write_text("provider:\n  type: local\n")
        env = child_environment() | {
            "HOME": str(self.scratch),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_TMPDIR": str(self.scratch),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*python_module("gpu.cluster.driver"), str(theirs.fileno()), str(gpus), "driver.pulse"]
            self._driver = Tethered(command, env=env, log=log, scratch=self.scratch, pass_fds=[theirs.fileno()])
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # The driver may freeze in the middle of a message.
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(silence_seconds), 0))
        self._connection = Connection(ours.detach())

    def spawn(
        self, gpus: Mapping[str, float], logs: Path, workdir: Path, env: dict[str, str]
    ) -> dict[str, tuple[str, int]]:
        """Starts an actor for each name in `gpus`, and returns its host and pid."""
        env = env | {"HOME": str(Path.home())}
        spawns = [
            Spawn(name, share, logs / f"{name}.log", self._pulse(name), workdir, env) for name, share in gpus.items()
        ]
        try:
            places = self._ask(spawns, self._silence_limit + (_START_SECONDS if not self._is_up else 2 * len(spawns)))
        except WorkerLost as error:
            raise ClusterLost(f"Ray could not start a worker. {error}") from None
        self._watches |= {name: PulseWatch(self._pulse(name)) for name in gpus}
        return dict(zip(gpus, places, strict=True))

    def call(self, calls: Mapping[str, tuple[str, tuple[Any, ...]]], seconds: float) -> list[Any]:
        """Calls a method on each worker at once. What a worker raised comes back as its result."""
        return self._ask([Call(name, pickle.dumps(call)) for name, call in calls.items()], seconds)

    def stop(self, worker: str, pid: int | None) -> None:
        self._watches.pop(worker, None)
        try:
            self._ask([Stop(worker, pid)], self._silence_limit)
        except WorkerLost:
            raise ClusterLost(f"Ray could not stop the worker {worker}.") from None

    def close(self) -> None:
        self._driver.close()
        self._connection.close()

    def _pulse(self, worker: str) -> Path:
        return self.scratch / f"{worker}.pulse"

    def _ask(self, messages: Sequence[Spawn | Call | Stop], seconds: float) -> list[Any]:
        workers = {next(self._requests): message.worker for message in messages}
        results: dict[int, Any] = {}
        deadline = time.monotonic() + seconds
        try:
            for request, message in zip(workers, messages, strict=True):
                self._connection.send((request, message))
            while waiting := [worker for request, worker in workers.items() if request not in results]:
                if self._connection.poll(BEAT_SECONDS):
                    reply: Reply = self._connection.recv()
                    if reply.request in workers:  # Others answer calls that were given up.
                        results[reply.request] = _unpacked(reply, workers[reply.request])
                    self._is_up = True
                else:
                    self._require_life(waiting)
                    if time.monotonic() > deadline:
                        raise OutOfTime(waiting[0], f"did not finish within its time limit of {seconds:.0f} s.")
        except (EOFError, OSError):
            raise ClusterLost(f"Ray has died. Its output is in {self._log}.") from None
        return [results[request] for request in workers]

    def _require_life(self, workers: list[str]) -> None:
        if self._driver_watch.silence() > self._silence_limit + (0 if self._is_up else _START_SECONDS):
            raise ClusterLost(f"Ray gave no sign of life for {self._silence_limit:g} s. Its output is in {self._log}.")
        for worker in workers:
            if worker in self._watches and self._watches[worker].silence() > self._silence_limit:
                raise WorkerLost(worker, f"is frozen: it gave no sign of life for {self._silence_limit:g} s.")


def _unpacked(reply: Reply, worker: str) -> Any:
    if reply.payload is None:
        raise WorkerLost(worker, f"has died.\n{reply.death}")
    return pickle.loads(reply.payload)
