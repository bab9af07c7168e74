"""Hands each group to a scorer as soon as it is committed, and collects the scores of a batch."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from checkpoints.journal.entry import StoredGroup
from checkpoints.journal.handouts import new_handouts, write_handouts
from gpu.cluster.context import RunContext
from gpu.scorers.limits import BatchOutcome, FailedCall, ScoredGroup
from gpu.scorers.worker import GroupToScore, ScoringJob, ScoringWorker
from gpu.workers.groups import Pending, WorkerGroup
from gpu.workers.manager import WorkerManager
from grpo.algorithm.rollouts import GroupId, Score
from grpo.clock import awake
from grpo.data.mixture import Mixture
from grpo.data.problems import SetId
from grpo.errors import PermanentError, RewardFailed
from grpo.rewards.arguments import ScoringContext
from grpo.rewards.code import RewardCode

_Scorer = WorkerGroup[ScoringWorker]


class Scoring:
    """One batch. A fault waits in `fault` for the stage that scores, so that generation can finish first."""

    def __init__(
        self,
        folder: Path,
        context: ScoringContext,
        data: Mixture,
        rewards: RewardCode,
        expected: Mapping[SetId, int],
        completions: int,
    ) -> None:
        """`completions` counts those that are yet to be generated too. `expected` is each set's likely part."""
        self.job, self._data = ScoringJob(new_handouts(folder, "problems"), context), data
        self._groups: dict[str, StoredGroup] = {}
        self.scored: dict[GroupId, StoredGroup] = {}
        """With their scores, in the order in which those came."""
        self.outcome = BatchOutcome(rewards.by_label, completions)
        self._rewards, self._expected, self._size = rewards, expected, completions
        self.began = awake()
        self.waiting: list[GroupToScore] = []
        self.fault: Exception | None = None

    def add(self, groups: Sequence[StoredGroup]) -> None:
        rows = (replace(self._data[summary.problem_index], images=(), demonstration=()) for summary, _ in groups)
        for group, position in zip(groups, write_handouts(self.job.problems, rows), strict=True):
            name = f"{self.job.problems.parents[1].name} {group.summary.id} {group.summary.problem_index}"
            self._groups[name] = group
            self.scored.pop(group.summary.id, None)  # The journal had lost it.
            self.waiting.append(GroupToScore(name, group.location, position))
        self._count_what_is_due()

    def _count_what_is_due(self) -> None:
        """A reward that only a small set has must not be allowed to fail for a share of the whole batch."""
        seen, due = Counter[str | None](), Counter[str]()
        for summary, _ in self._groups.values():
            seen[summary.set] += len(summary.completions)
        for data_set, expected in self._expected.items():
            for at, _ in self._rewards.of_sets[data_set]:
                due[self._rewards.definitions[at].label] += max(expected, seen[data_set.name])
        self.outcome.due |= {label: min(count, self._size) for label, count in due.items()}

    def take(self, report: ScoredGroup | FailedCall) -> None:
        """Raises `RewardFailed` once more has failed than may."""
        self.outcome.add(report)
        if isinstance(report, ScoredGroup) and report.scores is not None:
            summary, location = self._groups[report.name]
            self.scored[summary.id] = StoredGroup(summary.with_scores(report.scores), location)

    @property
    def scores(self) -> dict[GroupId, list[Score]]:
        return dict(sorted((group.summary.id, self.outcome.scores[name]) for name, group in self._groups.items()))


class Scorers:
    def __init__(self, manager: WorkerManager, run: RunContext) -> None:
        self._manager, self._listener = manager, run.listener
        self._taken: dict[_Scorer, dict[str, tuple[Scoring, GroupToScore]]] = {}
        self._polls: dict[_Scorer, Pending[list[ScoredGroup | FailedCall]]] = {}

    def dispatch(self, batch: Scoring) -> None:
        """Gives its waiting groups to the scorers with the least work."""
        scorers = self._manager.scorers
        if not scorers or isinstance(batch.fault, PermanentError):
            return
        dealt: dict[_Scorer, list[GroupToScore]] = {}
        for group in batch.waiting:
            scorer = min(scorers, key=lambda one: len(self._taken.get(one, ())))
            self._taken.setdefault(scorer, {})[group.name] = batch, group
            dealt.setdefault(scorer, []).append(group)
        batch.waiting = []
        for scorer, groups in dealt.items():
            self._send(scorer, batch.job, groups)

    def finish(self, batch: Scoring) -> None:
        """Waits for all its scores. After a lost scorer it raises, and calling it again goes on."""

        def awaited() -> list[Pending[Any]]:
            may_wait = batch.fault is None or isinstance(batch.fault, RewardFailed)  # For the calls under way.
            return [self._polls[scorer] for scorer in self._polls if may_wait and self._names(scorer, batch)]

        if batch.fault is None:
            self._manager.fill("scorer")
            self.dispatch(batch)
        try:
            self._manager.wait("score", kind := ("score", batch.job.problems.parents[1]), awaited)
        finally:
            self._manager.poll()
            fault, batch.fault = batch.fault, None
        if fault:
            raise fault
        self._manager.succeeded(kind, batch.began)

    def _names(self, scorer: _Scorer, batch: Scoring) -> list[str]:
        return [name for name, (owner, _) in self._taken.get(scorer, {}).items() if owner is batch]

    def _send(self, scorer: _Scorer, job: ScoringJob, groups: list[GroupToScore]) -> None:
        self._manager.submit(scorer, lambda worker, _: worker.score(job, groups), self._after_call, lane="urgent")
        self._poll(scorer)

    def _poll(self, scorer: _Scorer) -> None:
        if self._taken.get(scorer) and scorer not in self._polls:
            self._polls[scorer] = self._manager.submit(scorer, lambda worker, _: worker.poll_scores(), self._after_poll)

    def _after_poll(self, poll: Pending[list[ScoredGroup | FailedCall]]) -> None:
        del self._polls[scorer := poll.group]
        self._after_call(poll)
        for report in poll.results[0] if scorer in self._taken else ():
            if report.name not in self._taken[scorer]:  # It was taken back after a fault.
                continue
            batch, _ = self._taken[scorer][report.name]
            if isinstance(report, ScoredGroup):
                del self._taken[scorer][report.name]
            try:
                batch.take(report)
            except RewardFailed as failure:
                self._abort(batch, failure)
        self._poll(scorer)

    def _after_call(self, call: Pending[Any]) -> None:
        lost = self._taken.pop(call.group, {}).values() if call.fault else ()
        if call.fault and lost and all(batch.fault for batch, _ in lost):  # No stage will raise this one.
            self._listener.note_fault(call.fault)
        for batch, group in lost:
            batch.fault, batch.job = batch.fault or call.fault, replace(batch.job, attempt=batch.job.attempt + 1)
            batch.outcome.forget(group.name)
            batch.waiting.append(group)

    def _abort(self, batch: Scoring, failure: RewardFailed) -> None:
        if isinstance(batch.fault, RewardFailed):
            return
        batch.fault = failure
        for scorer in list(self._taken):
            if names := self._names(scorer, batch):
                self._manager.submit(scorer, partial(_abort_scoring, names), self._after_call, lane="urgent")


def _abort_scoring(names: list[str], worker: ScoringWorker, rank: int) -> None:
    return worker.abort_scoring(names)
