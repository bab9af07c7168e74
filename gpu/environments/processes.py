"""The episodes' processes: asks them without waiting, and kills those that overrun."""

import math
import resource
import signal
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import NamedTuple

from gpu.environments.fork_client import OUTSIDE_KILLS, Forked, ForkServer, crash
from gpu.generators.protocol import SampleId
from grpo.clock import awake
from grpo.config.user_code import digest
from grpo.data.problems import TRAIN, SetId
from grpo.errors import EnvironmentFailed
from grpo.turns.code import TurnCode
from grpo.turns.exchange import Answer, Close, Question, UseTools
from grpo.turns.session import asked_of, overran

# A call is first interrupted in its own process, which keeps the episode's state. This is for one that takes no notice.
_GRACE_SECONDS = 3.0


class StateLost:
    """In place of an answer: a new process has not come to the state in which the episode was saved."""


Outcome = Answer | EnvironmentFailed | StateLost


class AnsweredQuestion(NamedTuple):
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

    server: ForkServer
    questions: list[tuple[Question, int]] = field(default_factory=list)
    """Each with its seed."""
    answers: list[str] = field(default_factory=list)
    """Their digests."""
    was_killed: bool = False
    is_restoring: bool = False
    """Its first process was another engine's, and the new one has not caught up yet."""


class _Parked(NamedTuple):
    line: Forked | None
    asked: _Asked | None
    history: _History | None


class EpisodeProcesses:
    def __init__(self, code: TurnCode, seconds: float) -> None:
        self._seconds = seconds
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each episode takes one.
        self._lines: dict[SampleId, Forked] = {}
        self._asked: dict[SampleId, _Asked] = {}
        self._histories: dict[SampleId, _History] = {}
        self._parked: dict[Hashable, _Parked] = {}
        self._servers: dict[SetId, ForkServer] = {}
        try:
            for data_set, own in ((data_set, own) for data_set, own in code.sets.items() if own.definitions):
                same = (server for server in self._servers.values() if server.code == own)
                self._servers[data_set] = next(same, None) or ForkServer(own, seconds)
        except BaseException:
            self.close()
            raise
        self.schemas = {data_set: server.schemas for data_set, server in self._servers.items()}

    def ask(self, sample_id: SampleId, question: Question, seed: int, data_set: SetId = TRAIN) -> None:
        if sample_id in self._asked:  # It was asked before a pause.
            return
        if isinstance(question, Close) and sample_id not in self._lines:
            self._histories.pop(sample_id, None)  # No state is worth restoring only to be closed.
        history = self._histories.setdefault(sample_id, _History(self._servers[data_set]))
        history.questions.append((question, seed))
        self._send(sample_id, 0 if history.is_restoring else len(history.questions) - 1)

    def park(self, sample_id: SampleId, name: Hashable) -> None:
        """Keeps the episode's process, with any call that is under way, until `resume` is given that name."""
        line, asked = self._lines.pop(sample_id, None), self._asked.pop(sample_id, None)
        self._parked[name] = _Parked(line, asked, self._histories.pop(sample_id, None))

    def resume(
        self, sample_id: SampleId, name: Hashable, exchanges: Sequence[AnsweredQuestion], data_set: SetId
    ) -> bool:
        """Whether the episode can go on. Without its process, an environment gets its actions again when next needed.

        Tools are never called again, so an environment that they may have changed cannot be restored.
        """
        if parked := self._parked.pop(name, None):
            self._histories |= {sample_id: parked.history} if parked.history else {}
            self._lines |= {sample_id: parked.line} if parked.line else {}
            self._asked |= {sample_id: parked.asked} if parked.asked else {}
        elif (server := self._servers.get(data_set)) and server.code.environment:
            if any(isinstance(one.question, UseTools) for one in exchanges):
                return False
            questions, answers = [one[:2] for one in exchanges], [digest(one.answer) for one in exchanges]
            self._histories[sample_id] = _History(server, questions, answers, is_restoring=True)
        return True

    def answers(self, patience: float, at_least_one: bool) -> dict[SampleId, Outcome]:
        """Waits for the calls that are younger than `patience`."""
        found: dict[SampleId, Outcome] = {}
        while self._asked:
            lines = {self._lines[sample_id].connection: sample_id for sample_id in self._asked}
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
        for server in set(self._servers.values()):
            server.close()

    def _send(self, sample_id: SampleId, turn: int) -> None:
        history = self._histories[sample_id]
        if sample_id not in self._lines:
            self._lines[sample_id] = history.server.fork()
        (question, seed), expected = history.questions[turn], history.answers[turn : turn + 1]
        with suppress(ConnectionError):  # It was killed between two turns, which `answers` will find.
            self._lines[sample_id].connection.send((question, seed, *expected))
        now, calls = awake(), len(question.calls) if isinstance(question, UseTools) else 1
        self._asked[sample_id] = _Asked(turn, now, now + calls * self._seconds + _GRACE_SECONDS)

    def _end_process(self, sample_id: SampleId) -> int:
        """Returns its exit status."""
        forked = self._lines.pop(sample_id, None)
        return forked.server.end(forked) if forked else 0

    def _answer(self, sample_id: SampleId, *, has_come: bool) -> Outcome | None:
        """None if the episode has been asked an earlier question again."""
        turn, history = self._asked.pop(sample_id).turn, self._histories[sample_id]
        try:
            answer: Answer | EnvironmentFailed | None = self._lines[sample_id].connection.recv() if has_come else None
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
        question, is_killed = history.questions[-1][0], not has_overrun and status in OUTSIDE_KILLS
        culprit = "the agent" if history.server.code.is_agent else asked_of(question)
        if is_killed and not (history.was_killed or isinstance(question, Close)):
            history.was_killed = True
            self._send(sample_id, 0)
            return None
        self.end(sample_id)
        if is_killed:
            how = f"was killed twice by {signal.Signals(-status).name}, as happens when memory runs out"
            return Answer([], failure=f"{culprit} {how}")
        what = overran(self._seconds) if has_overrun else crash(status)
        if isinstance(question, UseTools) and not history.server.code.environment:
            return Answer([f"Error: the tool {what}."] * len(question.calls), errors=len(question.calls))
        return Answer([], failure=f"{culprit} {what}")
