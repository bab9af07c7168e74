"""The episodes' processes: asks them without waiting, and kills those that overrun."""

import math
import resource
import signal
import subprocess
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import NamedTuple

from gpu.generators.protocol import SampleId
from gpu.processes.reaper import stop_reaper
from gpu.processes.variables import episode_environment, python_module
from grpo.clock import awake
from grpo.config.user_code import digest
from grpo.errors import BadInput, EnvironmentFailed
from grpo.turns.calls import Schemas
from grpo.turns.code import EnvironmentCode
from grpo.turns.exchange import Answer, Close, Question, UseTools
from grpo.turns.session import asked_of, overran

# A call is first interrupted in its own process, which keeps the episode's state. This is for one that takes no notice.
_GRACE_SECONDS = 3.0
_IMPORT_SECONDS = 600.0
_OUTSIDE_KILLS = (-signal.SIGKILL, -signal.SIGTERM)


class StateLost:
    """In place of an answer: a new process has not come to the state in which the episode was saved."""


Outcome = Answer | EnvironmentFailed | StateLost


class Exchange(NamedTuple):
    question: Question
    seed: int
    answer: Answer


@dataclass(frozen=True)
class _Asked:
    turn: int
    """The question's place in its episode."""
    since: float
    deadline: float


@dataclass
class _History:
    """What it takes to bring a new process to the state of one that was killed."""

    questions: list[tuple[Question, int]] = field(default_factory=list)
    """Each with its seed."""
    answers: list[str] = field(default_factory=list)
    """Their digests."""
    was_killed: bool = False
    is_restoring: bool = False
    """Its first process was another engine's, and the new one has not caught up yet."""


class _Parked(NamedTuple):
    line: tuple[int, Connection] | None
    asked: _Asked | None
    history: _History


class EpisodeProcesses:
    def __init__(self, code: EnvironmentCode, seconds: float) -> None:
        self._seconds, self._has_environment = seconds, code.environment is not None
        self._is_agent = code.is_agent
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
        self._histories: dict[SampleId, _History] = {}
        self._parked: dict[Hashable, _Parked] = {}
        self._control.send((list(code.tools), code.environment, code.is_agent, seconds))
        self.schemas = self._schemas()

    def ask(self, sample_id: SampleId, question: Question, seed: int) -> None:
        if sample_id in self._asked:  # It was asked before a pause.
            return
        if isinstance(question, Close) and sample_id not in self._lines:
            self._histories.pop(sample_id, None)  # No state is worth restoring only to be closed.
        history = self._histories.setdefault(sample_id, _History())
        history.questions.append((question, seed))
        self._send(sample_id, 0 if history.is_restoring else len(history.questions) - 1)

    def park(self, sample_id: SampleId, name: Hashable) -> None:
        """Keeps the episode's process, with any call that is under way, until `resume` is given that name."""
        line, asked = self._lines.pop(sample_id, None), self._asked.pop(sample_id, None)
        self._parked[name] = _Parked(line, asked, self._histories.pop(sample_id, _History()))

    def resume(self, sample_id: SampleId, name: Hashable, exchanges: Sequence[Exchange]) -> bool:
        """Whether the episode can go on. Without its process, an environment gets its actions again when next needed.

        Tools are never called again, so an environment that they may have changed cannot be restored.
        """
        if parked := self._parked.pop(name, None):
            self._histories[sample_id] = parked.history
            self._lines |= {sample_id: parked.line} if parked.line else {}
            self._asked |= {sample_id: parked.asked} if parked.asked else {}
        elif self._has_environment:
            if any(isinstance(one.question, UseTools) for one in exchanges):
                return False
            questions, answers = [one[:2] for one in exchanges], [digest(one.answer) for one in exchanges]
            self._histories[sample_id] = _History(questions, answers, is_restoring=True)
        return True

    def answers(self, patience: float, at_least_one: bool) -> dict[SampleId, Outcome]:
        """Waits for the calls that are younger than `patience`."""
        found: dict[SampleId, Outcome] = {}
        while self._asked:
            lines = {self._lines[sample_id][1]: sample_id for sample_id in self._asked}
            youngest = max(asked.since for asked in self._asked.values())
            until = math.inf if at_least_one and not found else youngest + patience
            deadline = min(asked.deadline for asked in self._asked.values())
            ready = wait(lines, max(min(until, deadline) - awake(), 0))
            now = awake()
            for line, sample_id in lines.items():
                is_due = line in ready or self._asked[sample_id].deadline <= now
                if is_due and (answer := self._answer(sample_id, has_come=line in ready)):
                    found[sample_id] = answer
            if until <= now:
                break
        return found

    def end(self, sample_id: SampleId) -> None:
        self._histories.pop(sample_id, None)
        self._asked.pop(sample_id, None)
        self._end_process(sample_id)

    def close(self) -> None:
        if self._fork_server.returncode is None:
            stop_reaper(self._fork_server.pid)
        self._fork_server.wait()
        self._control.close()

    def _send(self, sample_id: SampleId, turn: int) -> None:
        if sample_id not in self._lines:
            line, theirs = Pipe()
            with theirs:
                self._control.send(None)
                send_handle(self._control, theirs.fileno(), self._fork_server.pid)
            self._lines[sample_id] = self._control.recv(), line
        history = self._histories[sample_id]
        (question, seed), expected = history.questions[turn], history.answers[turn : turn + 1]
        with suppress(ConnectionError):  # It was killed between two turns, which `answers` will find.
            self._lines[sample_id][1].send((question, seed, *expected))
        now, calls = awake(), len(question.calls) if isinstance(question, UseTools) else 1
        self._asked[sample_id] = _Asked(turn, now, now + calls * self._seconds + _GRACE_SECONDS)

    def _end_process(self, sample_id: SampleId) -> int:
        """Returns its exit status."""
        if sample_id not in self._lines:
            return 0
        pid, line = self._lines.pop(sample_id)
        with line:
            self._control.send(pid)
            return int(self._control.recv())

    def _schemas(self) -> Schemas:
        try:
            deadline = awake() + _IMPORT_SECONDS
            while not self._control.poll(1):
                if awake() > deadline:
                    raise BadInput(f"Importing the tools and the environment takes over {_IMPORT_SECONDS:g} s.")
            loaded: Schemas | BadInput = self._control.recv()
            if isinstance(loaded, BadInput):
                raise loaded
            return loaded
        except (EOFError, ConnectionError):
            status = self._fork_server.wait()
            if status in _OUTSIDE_KILLS:  # It is worth another try.
                raise ChildProcessError(f"Importing the tools and the environment {_crash(status)}.") from None
            raise BadInput(f"Importing the tools and the environment {_crash(status)}.") from None
        except BadInput:
            self.close()
            raise

    def _answer(self, sample_id: SampleId, *, has_come: bool) -> Outcome | None:
        """None if the episode has been asked an earlier question again."""
        turn, history = self._asked.pop(sample_id).turn, self._histories[sample_id]
        try:
            answer: Answer | EnvironmentFailed | None = self._lines[sample_id][1].recv() if has_come else None
        except (EOFError, ConnectionError):
            answer = None
        if answer is None:
            return self._after_death(sample_id, has_overrun=not has_come)
        if turn == len(history.questions) - 1:
            history.answers.append(digest(answer))
            history.is_restoring = False
            return answer
        if digest(answer) != history.answers[turn]:
            self.end(sample_id)
            failure = "its process was killed from outside, and a new one gave other answers"
            return StateLost() if history.is_restoring else Answer([], failure=failure)
        self._send(sample_id, turn + 1)
        return None

    def _after_death(self, sample_id: SampleId, *, has_overrun: bool) -> Answer | None:
        """A kill from outside is no part of the episode, so a new process goes through it again. But only once."""
        status, history = self._end_process(sample_id), self._histories[sample_id]
        question, is_killed = history.questions[-1][0], not has_overrun and status in _OUTSIDE_KILLS
        culprit = "the agent" if self._is_agent else asked_of(question)
        if is_killed and not (history.was_killed or isinstance(question, Close)):
            history.was_killed = True
            self._send(sample_id, 0)
            return None
        self.end(sample_id)
        if is_killed:
            how = f"was killed twice by {signal.Signals(-status).name}, as happens when memory runs out"
            return Answer([], failure=f"{culprit} {how}")
        what = overran(self._seconds) if has_overrun else _crash(status)
        if isinstance(question, UseTools) and not self._has_environment:
            return Answer([f"Error: the tool {what}."] * len(question.calls), errors=len(question.calls))
        return Answer([], failure=f"{culprit} {what}")


def _crash(status: int) -> str:
    return f"ended its process with {f'status {status}' if status >= 0 else signal.Signals(-status).name}"
