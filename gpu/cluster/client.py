"""A Ray cluster as the flow's process sees it, through the driver. No wait here is without a limit."""

import itertools
import math
import pickle
import secrets
import site
import socket
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from gpu.cluster.calls import Invocation
from gpu.cluster.heartbeat import BEAT_SECONDS, DRIVER, HeartbeatWatch, heartbeat_file
from gpu.cluster.messages import Call, Inspect, Lane, NodeReport, Reply, Request, Reserve, Setup, Shutdown, Spawn, Stop
from gpu.cluster.ray_start import new_scratch
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import child_environment, python_module
from grpo.clock import awake
from grpo.errors import BadInput

_START_SECONDS = 90.0
_NODES_SECONDS = 300.0
# When one rank dies, the others raise. This is how long its death may take to be reported as the true cause.
_CAUSE_SECONDS = 3.0


class ClusterLost(Exception):
    """Ray has died or frozen, or has lost one of the run's nodes."""

    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message)
        self.node = node


class WorkerLost(Exception):
    def __init__(self, worker: str, what_happened: str) -> None:
        super().__init__(f"The worker {worker} {what_happened}")
        self.worker = worker


class OutOfTime(WorkerLost):
    """The worker is alive, and its call has not returned."""

    def __init__(self, worker: str, seconds: float) -> None:
        super().__init__(worker, f"did not finish within its time limit of {seconds:.0f} s.")


@dataclass(eq=False)
class Ticket:
    """Calls that are under way."""

    workers: list[str]
    began: float = field(default_factory=awake)
    replies: dict[str, Reply] = field(default_factory=dict)
    """In the order in which they came."""
    seconds: float = 0.0
    """Until the latest of them."""
    results: dict[str, Any] = field(default_factory=dict)
    """The replies that have been unpickled."""
    patience_ends: float = math.inf

    @property
    def awaited(self) -> list[str]:
        return [worker for worker in self.workers if worker not in self.replies]


class Cluster:
    def __init__(self, setup: Setup, log: Path) -> None:
        self.scratch = new_scratch()
        self._log, self._silence_limit = log, setup.silence_seconds
        self._requests = itertools.count()
        self._open: dict[int, tuple[Ticket, str]] = {}
        self._watches: dict[str, HeartbeatWatch] = {}
        self._driver_watch, self._is_up = HeartbeatWatch(heartbeat_file(self.scratch, DRIVER)), False
        env = setup.defaults | child_environment(on_loopback=setup.kind == "local")
        if setup.kind != "ray":
            env |= {"HOME": str(self.scratch), "PYTHONUSERBASE": site.getuserbase(), "RAY_TMPDIR": str(self.scratch)}
            env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        if setup.kind == "slurm":
            env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*python_module("gpu.cluster.driver"), str(theirs.fileno())]
            self._driver = Supervised(command, env=env, log=log, scratch=self.scratch, pass_fds=[theirs.fileno()])
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):  # The driver may freeze in the middle of a message.
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(setup.silence_seconds), 0))
        self._connection = Connection(ours.detach())
        self._connection.send_bytes(pickle.dumps(setup))

    def inspect(self, message: Inspect) -> list[NodeReport]:
        reports: list[NodeReport] = self._ask({DRIVER: message}, _NODES_SECONDS, "list its nodes")[0]
        return reports

    def reserve(self, message: Reserve) -> dict[str, list[str]] | None:
        gpus: dict[str, list[str]] | None = self._ask({DRIVER: message}, _NODES_SECONDS, "reserve the nodes")[0]
        return gpus

    def spawn(self, spawns: Sequence[Spawn]) -> list[tuple[str, int]]:
        """Starts actors, and returns each one's host and pid."""
        seconds = self._silence_limit + 2 * len(spawns) + (0 if self._is_up and not spawns[0].node else _START_SECONDS)
        places = self._ask({spawn.worker: spawn for spawn in spawns}, seconds, "start a worker")
        self._watches |= {spawn.worker: HeartbeatWatch(heartbeat_file(self.scratch, spawn.worker)) for spawn in spawns}
        return places

    def submit(self, calls: Mapping[str, Invocation], *, lane: Lane | None = None) -> Ticket:
        """Calls a method on each worker at once."""
        receivers: dict[bytes, list[str]] = {}
        for name, call in calls.items():
            receivers.setdefault(pickle.dumps(tuple(call)), []).append(name)
        messages = {(*names,): Call((*names,), payload, lane) for payload, names in receivers.items()}
        return self._send(Ticket(list(calls)), messages)

    def results(self, ticket: Ticket) -> dict[str, Any] | None:
        """None while they are awaited. What a worker raised is its result, and the others' may then be missing."""
        for worker, reply in itertools.islice(ticket.replies.items(), len(ticket.results), None):
            if reply.payload is None:
                raise WorkerLost(worker, f"has died.\n{reply.death}")
            ticket.results[worker] = pickle.loads(reply.payload)
            if isinstance(ticket.results[worker], Exception):
                ticket.patience_ends = min(ticket.patience_ends, awake() + _CAUSE_SECONDS)
        is_over = len(ticket.results) == len(ticket.workers) or awake() > ticket.patience_ends
        return ticket.results if is_over else None

    def receive(self) -> None:
        """Waits a moment for a reply to any call, and takes all that have come."""
        if self._receive(BEAT_SECONDS):
            while self._receive(0):
                pass

    def require_life(self, ticket: Ticket) -> None:
        """Raises if Ray is frozen, or a worker that has yet to reply."""
        if self._driver_watch.silence() > self._silence_limit + (0 if self._is_up else _START_SECONDS):
            raise self._lost(f"Ray gave no sign of life for {self._silence_limit:g} s.")
        for worker in ticket.awaited:
            is_silent = worker in self._watches and self._watches[worker].silence() > self._silence_limit
            if is_silent and self._driver_watch.silence() < self._silence_limit / 2:  # Else it is Ray that is frozen.
                raise WorkerLost(worker, f"is frozen: it gave no sign of life for {self._silence_limit:g} s.")

    def collect(self, ticket: Ticket, seconds: float) -> dict[str, Any]:
        """Waits for `results`."""
        deadline = awake() + seconds
        while (results := self.results(ticket)) is None:
            if not self._receive(BEAT_SECONDS):
                self.require_life(ticket)
                if awake() > deadline:
                    raise OutOfTime(ticket.awaited[0], seconds)
        return results

    def stop(self, pids: Mapping[str, int]) -> None:
        for worker in pids:
            self._watches.pop(worker, None)
        self._open = {request: owner for request, owner in self._open.items() if owner[1] not in pids}
        self._ask({worker: Stop(worker, pid) for worker, pid in pids.items()}, self._silence_limit, "stop a worker")

    def close(self) -> None:
        self._driver.close()
        self._connection.close()

    def _ask(self, messages: Mapping[str, Request], seconds: float, purpose: str) -> list[Any]:
        singly: dict[tuple[str, ...], Request] = {(name,): message for name, message in messages.items()}
        try:
            results = self.collect(self._send(Ticket(list(messages)), singly), seconds)
        except WorkerLost as error:
            raise ClusterLost(f"Ray could not {purpose}. {error}") from None
        return [results[name] for name in messages]

    def _send(self, ticket: Ticket, messages: Mapping[tuple[str, ...], Request]) -> Ticket:
        """Each message is under the names of those who will answer it."""
        for workers, message in messages.items():
            numbered = {next(self._requests): (ticket, worker) for worker in workers}
            self._open |= numbered
            try:
                # After a failed `send`, collecting its traceback crashes Python 3.12.1 and earlier.
                self._connection.send_bytes(pickle.dumps((min(numbered), message)))
            except OSError:
                while self._receive(BEAT_SECONDS):  # It may have said why it left.
                    pass
                raise self._lost("Ray has died.") from None
        return ticket

    def _receive(self, seconds: float) -> bool:
        try:
            if not self._connection.poll(seconds):
                return False
            reply: Reply | Shutdown = self._connection.recv()
        except (EOFError, OSError):
            raise self._lost("Ray has died.") from None
        if isinstance(reply, Shutdown):
            raise BadInput(reply.reason) if reply.is_permanent else self._lost(reply.reason, reply.node)
        self._is_up = True
        if reply.request in self._open:  # Others answer calls that were given up.
            ticket, worker = self._open.pop(reply.request)
            ticket.replies[worker], ticket.seconds = reply, awake() - ticket.began
        return True

    def _lost(self, reason: str, node: str | None = None) -> ClusterLost:
        return ClusterLost(f"{reason} Ray's output is in {self._log}.", node)
