"""Keeps the reward processes busy, and replaces those that overrun a call's time limit or die."""

import itertools
import signal
import socket
import struct
import subprocess
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

from gpu.processes.reaper import stop_reaper
from gpu.processes.variables import python_module
from gpu.scorers.runner import Request, timed_out
from grpo.clock import awake
from grpo.config.user_code import Definition
from grpo.errors import BadInput
from grpo.rewards.functions import Signature
from grpo.rewards.results import Failure, Outcome

_LOAD_SECONDS = 900
_MESSAGE_SECONDS = 60
_POLL_SECONDS = 0.05
# An async call is first cancelled. Only one that does not yield to that costs its process.
_CANCEL_SECONDS = 2.0


class RunnerLost(Exception):
    """A reward process ended or froze while it loaded the functions."""


@dataclass(eq=False)
class Call:
    label: str
    arguments: dict[str, Any]
    scores: int | None
    seconds: float
    is_suspect: bool = False
    """It shared a process that had to be killed, and now runs alone, so that no other call takes its blame."""


class Runner:
    def __init__(self, definitions: Sequence[Definition]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*python_module("gpu.scorers.runner"), str(theirs.fileno())]
            # In a group of its own, so that Ctrl-C does not reach it.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], process_group=0
            )
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", _MESSAGE_SECONDS, 0))
        self.connection = Connection(ours.detach())
        self.signatures: dict[str, Signature] | None = None
        self.running: dict[int, tuple[Call, float]] = {}
        """Each call under way, and when its time is up."""
        self.load_deadline = awake() + _LOAD_SECONDS
        self._numbers = itertools.count()
        self._send(list(definitions))

    def begin(self, call: Call, grace: float) -> None:
        number = next(self._numbers)
        self._send(Request(number, call.label, call.arguments, call.scores, call.seconds))
        self.running[number] = call, awake() + call.seconds + grace

    def replies(self) -> tuple[list[tuple[Call, Outcome]], bool]:
        """What has come, and whether the process is still there."""
        found = []
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, BadInput):
                    raise message
                if self.signatures is None:
                    self.signatures = message
                else:
                    found.append((self.running.pop(message[0])[0], message[1]))
        except (EOFError, OSError):
            return found, False
        return found, True

    def end(self) -> str:
        """Says how it ended."""
        stop_reaper(self._process.pid)
        status = self._process.wait()
        self.connection.close()
        return f"by the signal {signal.Signals(-status).name}" if status < 0 else f"with exit status {status}"

    def _send(self, message: object) -> None:
        try:
            self.connection.send(message)
        except OSError:  # It is dead or frozen, and `replies` will find it gone.
            stop_reaper(self._process.pid)


@dataclass(eq=False)
class RunnerPool:
    """Processes that hold the same functions, and the calls that wait for them."""

    definitions: Sequence[Definition]
    processes: int
    width: int | None = None
    """How many async calls one process has under way. None for plain functions."""
    waiting: deque[Call] = field(default_factory=deque)
    runners: list[Runner] = field(default_factory=list)

    def advance(self) -> list[tuple[Call, Outcome]]:
        finished = [outcome for runner in list(self.runners) for outcome in self._collect(runner)]
        for runner in self.runners:
            while self.waiting and self._has_room(runner, self.waiting[0]):
                runner.begin(self.waiting.popleft(), _CANCEL_SECONDS if self.width else 0.0)
        starting = sum(runner.signatures is None for runner in self.runners)
        for _ in range(min(len(self.waiting) - starting, self.processes - len(self.runners))):
            self.runners.append(Runner(self.definitions))
        return finished

    def close(self) -> None:
        self.waiting.clear()
        while self.runners:
            self.runners.pop().end()

    def _has_room(self, runner: Runner, call: Call) -> bool:
        if runner.signatures is None or len(runner.running) >= (self.width or 1):
            return False
        return not runner.running or not (call.is_suspect or any(c.is_suspect for c, _ in runner.running.values()))

    def _collect(self, runner: Runner) -> list[tuple[Call, Outcome]]:
        now = awake()
        finished, is_alive = runner.replies()
        deadlines = [due for _, due in runner.running.values()] if runner.signatures else [runner.load_deadline]
        if is_alive and now < min(deadlines, default=now + 1):
            return finished
        self.runners.remove(runner)
        ending, calls = runner.end(), [call for call, _ in runner.running.values()]
        if runner.signatures is None:
            how = f"took over {_LOAD_SECONDS} s" if is_alive else f"ended its process {ending}"
            raise RunnerLost(f"Loading {', '.join(sorted({d.place for d in self.definitions}))} {how}.")
        if len(calls) == 1:
            crash = Failure("crash", f"ended its process {ending}")
            return [*finished, (calls[0], timed_out(calls[0].seconds) if is_alive else crash)]
        if calls and is_alive and self.width:  # They held each other up, which only blocking code does.
            self.width = max(self.width // 4, 1)
            print(f"`{calls[0].label}` is async, and blocks. It now gets {self.width} call(s) at once.", flush=True)
        for call in calls:
            call.is_suspect = True
        self.waiting.extend(calls)
        return finished


def advance(pools: Sequence[RunnerPool]) -> list[tuple[Call, Outcome]]:
    """Hands out what is waiting, and returns what has finished. If nothing has, it waits a moment."""
    finished = [outcome for pool in pools for outcome in pool.advance()]
    if not finished:
        wait([runner.connection for pool in pools for runner in pool.runners], _POLL_SECONDS)
    return finished
