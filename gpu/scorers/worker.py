"""The process on each node that reads groups from the journal and scores them. Between batches, it compacts steps."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from checkpoints.journal.entry import Location, Stamp
from checkpoints.journal.group_files import GroupReader, compact
from checkpoints.journal.handouts import read_handout
from checkpoints.journal.score_log import ScoreLog
from gpu.scorers.limits import FailedCall, ScoredGroup
from gpu.scorers.scorer import Scorer, ToScore
from grpo.algorithm.rollouts import Score
from grpo.rewards.arguments import Reply, ScoringContext
from grpo.rewards.code import RewardCode

# A step's rollouts, those of the next step, and an evaluation.
_BATCHES_AT_ONCE = 3


@dataclass(frozen=True)
class ScoringJob:
    problems: Path
    """The handouts with its rows. They lie in the folder of the step's commits."""
    context: ScoringContext
    attempt: int = 0
    """It goes up when a scorer is lost, so that the others read what that one has logged."""


class GroupToScore(NamedTuple):
    name: str
    location: Location
    problem_position: int


class ScoringWorker:
    def __init__(self, name: str, code: RewardCode, processes: int, rank: int, scorers: int) -> None:
        self._scorer = Scorer(code, processes, rank, scorers)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._log_of = lru_cache(_BATCHES_AT_ONCE)(lambda job: ScoreLog(job.problems.parent, name))

    def score(self, job: ScoringJob, groups: Sequence[GroupToScore]) -> None:
        """Queues the groups. It runs on a second thread, so it gets through while `poll_scores` waits."""
        self._inbox.put(partial(self._submit, job, groups))

    def abort_scoring(self, names: Collection[str]) -> None:
        """Cancels those groups, also from the second thread."""
        self._inbox.put(partial(self._scorer.abort, names))

    def poll_scores(self) -> list[ScoredGroup | FailedCall]:
        """Returns as soon as there is something to report, or nothing to do."""
        while True:
            while not self._inbox.empty():
                self._inbox.get()()
            if (reports := self._scorer.advance()) or not self._scorer.is_busy:
                return reports

    def compact(
        self,
        journal: Path,
        file: str,
        groups: Sequence[tuple[Location, list[Score]]],
        labels: Sequence[str],
        stamp: Stamp,
    ) -> None:
        compact(journal, file, groups, labels, stamp)

    def close(self) -> None:
        self._scorer.close()

    def _submit(self, job: ScoringJob, groups: Sequence[GroupToScore]) -> None:
        reader = GroupReader(job.problems.parents[1])
        for name, location, position in groups:
            replies = [*map(Reply.of, reader.read(location).completions)]
            group = ToScore(name, read_handout(job.problems, position), replies)
            self._scorer.submit(group, job.context, self._log_of(job))
