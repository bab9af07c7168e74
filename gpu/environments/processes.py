"""The episodes' processes: asks them without waiting, and kills those that overrun."""

import math
import resource
import signal
import subprocess
import time
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle

from gpu.generators.protocol import SampleId
from gpu.processes.variables import episode_environment, python_module
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.calls import Schemas
from grpo.turns.code import EnvironmentCode
from grpo.turns.exchange import Answer, Close, Question, UseTools
from grpo.turns.session import asked_of, overran

# A call is first interrupted in its own process, which keeps the episode's state. This is for one that takes no notice.
_GRACE_SECONDS = 3.0
_IMPORT_SECONDS = 600.0


@dataclass(frozen=True)
class _Asked:
    question: Question
    since: float
    deadline: float


class EpisodeProcesses:
    def __init__(self, code: EnvironmentCode, seconds: float) -> None:
        self._seconds, self._has_environment = seconds, code.environment is not None
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each episode takes one.
        self._control, theirs = Pipe()
        with theirs:
            self._fork_server = subprocess.Popen(
                [*python_module("gpu.environments.fork_server"), str(theirs.fileno())],
                env=episode_environment(),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._lines: dict[SampleId, tuple[int, Connection]] = {}
        self._asked: dict[SampleId, _Asked] = {}
        self._control.send((list(code.tools), code.environment, seconds))
        self.schemas = self._schemas()

    def ask(self, sample_id: SampleId, question: Question, seed: int) -> None:
        if sample_id not in self._lines:
            line, theirs = Pipe()
            with theirs:
                self._control.send(None)
                send_handle(self._control, theirs.fileno(), self._fork_server.pid)
            self._lines[sample_id] = self._control.recv(), line
        self._lines[sample_id][1].send((question, seed))
        now, calls = time.monotonic(), len(question.calls) if isinstance(question, UseTools) else 1
        self._asked[sample_id] = _Asked(question, now, now + calls * self._seconds + _GRACE_SECONDS)

    def answers(self, patience: float, at_least_one: bool) -> dict[SampleId, Answer | EnvironmentFailed]:
        """Waits for the calls that are younger than `patience`."""
        found: dict[SampleId, Answer | EnvironmentFailed] = {}
        while self._asked:
            lines = {self._lines[sample_id][1]: sample_id for sample_id in self._asked}
            youngest = max(asked.since for asked in self._asked.values())
            until = math.inf if at_least_one and not found else youngest + patience
            deadline = min(asked.deadline for asked in self._asked.values())
            ready = wait(lines, max(min(until, deadline) - time.monotonic(), 0))
            now = time.monotonic()
            for line, sample_id in lines.items():
                if line in ready or self._asked[sample_id].deadline <= now:
                    found[sample_id] = self._answer(sample_id, has_come=line in ready)
            if until <= now:
                break
        return found

    def end(self, sample_id: SampleId) -> int | None:
        """Returns the exit status of its process, if it had one."""
        if sample_id not in self._lines:
            return None
        pid, line = self._lines.pop(sample_id)
        self._control.send(pid)
        line.close()
        return int(self._control.recv())

    def close(self) -> None:
        """The fork server ends the episodes' processes, also when this one is killed."""
        self._control.close()
        try:
            self._fork_server.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._fork_server.kill()
            self._fork_server.wait()

    def _schemas(self) -> Schemas:
        try:
            if not self._control.poll(_IMPORT_SECONDS):
                raise BadInput(f"Importing the tools and the environment takes over {_IMPORT_SECONDS:g} s.")
            loaded: Schemas | BadInput = self._control.recv()
            if isinstance(loaded, BadInput):
                raise loaded
            return loaded
        except (EOFError, ConnectionError):
            status = self._fork_server.wait()
            _require_no_outside_kill(status)
            raise BadInput(f"Importing the tools and the environment {_crash(status)}.") from None
        except BadInput:
            self.close()
            raise

    def _answer(self, sample_id: SampleId, *, has_come: bool) -> Answer | EnvironmentFailed:
        question = self._asked.pop(sample_id).question
        try:
            if has_come:
                answer: Answer | EnvironmentFailed = self._lines[sample_id][1].recv()
                return answer
        except (EOFError, ConnectionError):
            pass
        status = self.end(sample_id) or 0
        if has_come and not isinstance(question, Close):
            _require_no_outside_kill(status)
        what = _crash(status) if has_come else overran(self._seconds)
        if isinstance(question, UseTools) and not self._has_environment:
            return Answer([f"Error: the tool {what}."] * len(question.calls), errors=len(question.calls))
        return Answer([], failure=f"{asked_of(question)} {what}")


def _crash(status: int) -> str:
    return f"ended its process with {f'status {status}' if status >= 0 else signal.Signals(-status).name}"


def _require_no_outside_kill(status: int) -> None:
    """That is no part of the episode, and must not change the run's result. The stage is tried again."""
    if status in (-signal.SIGKILL, -signal.SIGTERM):
        raise ChildProcessError(
            f"A process of the tools or the environment was killed by {signal.Signals(-status).name}."
        )
