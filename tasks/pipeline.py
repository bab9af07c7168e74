"""Takes a batch's groups from the engines, through the journal, to the scorers. Only their summaries come here.

Generation and scoring go on while the flow waits for anything, and outlast a task, so that its retry joins them.
"""

import time
from functools import partial

from checkpoints.journal.entry import Stamp, StoredGroup
from gpu.cluster.context import RunContext
from gpu.generators.dispatch import Generation
from gpu.scorers.dispatch import Scorers, Scoring
from gpu.workers.manager import WorkerManager
from tasks.batches import Batches
from tasks.compaction import Compactions
from tasks.recovery import Recovery
from tasks.run import Run


class Pipeline:
    def __init__(
        self, run: Run, context: RunContext, manager: WorkerManager, recovery: Recovery, compactions: Compactions
    ) -> None:
        self._run, self._context, self._manager = run, context, manager
        self._recovery, self._compactions, self._scorers = recovery, compactions, Scorers(manager)
        self._generations: dict[tuple[Batches, int], Generation] = {}
        self._scorings: dict[tuple[Batches, int], Scoring] = {}

    def begin_generating(self, kind: Batches, step: int) -> None:
        """Returns at once."""
        if (kind, step) in self._generations or not (missing := kind.missing(step)):
            return
        stamp = kind.stamp(step)
        engines = self._recovery.engines_with(stamp.version)
        self._manager.fill("scorer")
        scoring = self._scoring(kind, step)
        generation = Generation(self._manager, self._context, partial(self._record, kind, step, stamp, scoring))
        folder, round = kind.journal.commits(step), kind.current_round(step)
        generation.begin(engines, folder, stamp, kind.sampling, round, missing, kind.assignment)
        self._generations[kind, step] = generation

    def generate(self, kind: Batches, step: int) -> None:
        """Waits until the round under way is committed."""
        self.begin_generating(kind, step)
        if generation := self._generations.pop((kind, step), None):
            generation.finish()

    def score(self, kind: Batches, step: int) -> None:
        """Waits until all that is generated is scored."""
        if not kind.unscored(step):
            return
        began, scoring = time.monotonic(), self._scoring(kind, step)
        self._scorers.finish(scoring)
        kind.journal.add_scores(step, scoring.scores, self._run.inputs.rewards.fingerprint, time.monotonic() - began)
        del self._scorings[kind, step]
        for warning in scoring.outcome.warnings:
            self._run.log.warn(warning)

    def forget(self) -> None:
        """When the workers are released. What they have finished is in the journal."""
        self._generations, self._scorings, self._scorers = {}, {}, Scorers(self._manager)

    def _scoring(self, kind: Batches, step: int) -> Scoring:
        if (kind, step) not in self._scorings:
            unscored, run = kind.unscored(step), self._run
            problems = {summary.id: summary.problem_index for summary, _ in unscored}
            problems |= {group: kind.problem_index(group) for group in kind.missing(step)}
            folder, context = kind.journal.commits(step), kind.scoring_context(step)
            self._compactions.expect(kind, step)
            scoring = Scoring(folder, context, kind.data, problems, run.recipe.rewards, kind.sampling.completions)
            scoring.add(unscored)
            self._scorings[kind, step] = scoring
        return self._scorings[kind, step]

    def _record(
        self, kind: Batches, step: int, stamp: Stamp, scoring: Scoring, groups: list[StoredGroup], seconds: float
    ) -> None:
        kind.journal.add_commit(step, groups, stamp, seconds)
        scoring.add(groups)
        self._scorers.dispatch(scoring)
