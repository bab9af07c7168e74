"""Takes a batch's groups from the engines, through the journal, to the scorers. Only their summaries come here.

Generation and scoring go on while the flow waits for anything, and outlast a task, so that its retry joins them.
"""

from functools import partial

from checkpoints.journal.entry import Stamp, StoredGroup
from gpu.cluster.context import RunContext
from gpu.generators.dispatch import Generation
from gpu.scorers.dispatch import Scorers, Scoring
from gpu.workers.manager import WorkerManager
from grpo.clock import awake
from tasks.batches import Batches
from tasks.compaction import Compactions
from tasks.recovery import Recovery
from tasks.run import Run


class Pipeline:
    def __init__(
        self, run: Run, context: RunContext, manager: WorkerManager, recovery: Recovery, compactions: Compactions
    ) -> None:
        self._run, self._context, self._manager = run, context, manager
        self._recovery, self._compactions, self._scorers = recovery, compactions, Scorers(manager, context)
        self._generations: dict[tuple[Batches, int], Generation] = {}
        self._scorings: dict[tuple[Batches, int], Scoring] = {}

    def begin_generating(self, batches: Batches, step: int) -> None:
        """Starts generating the step's missing groups, without waiting."""
        if (batches, step) in self._generations or not (missing := batches.to_generate(step)):
            return
        stamp = batches.stamp(step)
        engines = self._recovery.engines_with(stamp.version)
        self._manager.fill("scorer")
        scoring = self._scoring(batches, step)
        generation = Generation(self._manager, self._context, partial(self._record, batches, step, stamp, scoring))
        folder, round = batches.journal.commits(step), batches.current_round(step)
        generation.begin(engines, folder, stamp, batches.sampling, round, missing, batches.assignment)
        self._generations[batches, step] = generation

    def generate(self, batches: Batches, step: int) -> None:
        """Waits until the round under way is committed."""
        self.begin_generating(batches, step)
        if generation := self._generations.pop((batches, step), None):
            generation.finish()

    def score(self, batches: Batches, step: int) -> None:
        """Waits until all that is generated is scored."""
        if not batches.unscored(step):
            return
        began, scoring = awake(), self._scoring(batches, step)
        self._scorers.finish(scoring)
        batches.journal.add_scores(step, scoring.scores, self._run.inputs.rewards.fingerprint, awake() - began)
        del self._scorings[batches, step]
        for warning in scoring.outcome.warnings:
            self._run.log.warn(warning)

    def forget(self) -> None:
        """Drops the work under way, once the workers are released. What they have finished is in the journal."""
        self._generations, self._scorings, self._scorers = {}, {}, Scorers(self._manager, self._context)

    def _scoring(self, batches: Batches, step: int) -> Scoring:
        if (batches, step) not in self._scorings:
            unscored, run = batches.unscored(step), self._run
            problems = {summary.id: summary.problem_index for summary, _ in unscored}
            problems |= {group: batches.problem_index(group) for group in batches.missing(step)}
            folder, context = batches.journal.commits(step), batches.scoring_context(step)
            self._compactions.expect(batches, step)
            scoring = Scoring(folder, context, batches.data, problems, run.recipe.rewards, batches.sampling.completions)
            scoring.add(unscored)
            self._scorings[batches, step] = scoring
        return self._scorings[batches, step]

    def _record(
        self, batches: Batches, step: int, stamp: Stamp, scoring: Scoring, groups: list[StoredGroup], seconds: float
    ) -> None:
        batches.journal.add_commit(step, groups, stamp, seconds)
        scoring.add(groups)
        self._scorers.dispatch(scoring)
