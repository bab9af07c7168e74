"""Takes a batch's groups from the engines, through the journal, to the scorers. Only their summaries come here.

Generation and scoring go on while the flow waits for anything, and outlast a task, so that its retry joins them.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from checkpoints.files import writing_to
from checkpoints.journal.backlog import Placed
from checkpoints.journal.entry import Stamp
from checkpoints.journal.handouts import new_handouts, write_handouts
from checkpoints.journal.snapshots import Snapshot
from gpu.cluster.context import RunContext
from gpu.generators.dispatch import Commit, Generation, Occupancy
from gpu.generators.jobs import GenerationJob
from gpu.generators.partial_dispatch import PartialGeneration
from gpu.scorers.dispatch import Scorers, Scoring
from gpu.workers.manager import WorkerManager
from gpu.workers.teachers import teacher_scores
from grpo.algorithm.rollouts import GroupId
from grpo.clock import awake
from tasks.batches import Batches
from tasks.compaction import Compactions
from tasks.partial_batches import PartialBatches
from tasks.recovery import Recovery
from tasks.run import Run


class Pipeline:
    def __init__(
        self, run: Run, context: RunContext, manager: WorkerManager, recovery: Recovery, compactions: Compactions
    ) -> None:
        self._run, self._context, self._manager = run, context, manager
        self._recovery, self._compactions, self._scorers = recovery, compactions, Scorers(manager, context)
        self._generations: dict[Batches, Generation] = {}
        self._scorings: dict[tuple[Batches, int], Scoring] = {}
        self._occupancy = Occupancy()

    def begin_generating(self, batches: Batches, step: int) -> None:
        """Starts on the step's missing groups, and on those of later steps that the same weights may sample."""
        if batches in self._generations or not (intake := batches.intake(step)):
            return
        stamp = batches.stamp(min(intake.free))
        occupancy = self._occupancy if batches is self._run.rollouts else Occupancy()
        common = self._manager, self._context, intake, partial(self._record, batches, stamp), occupancy
        generation = (
            PartialGeneration(*common, batches.snapshots, partial(self._save, batches, stamp))
            if isinstance(batches, PartialBatches)
            else Generation(*common)
        )
        engines = self._recovery.engines_with(stamp.version)
        self._manager.fill("scorer")
        generation.begin(engines, batches.workspace(intake), stamp, batches.sampling, batches.assignment)
        self._generations[batches] = generation

    def generate(self, batches: Batches, step: int) -> None:
        """Waits until the step's round is committed."""
        if batches.are_given:
            self._write_demonstrations(batches, step)
            return
        if (running := self._generations.get(batches)) and batches.lacking(step) and not running.lacks_groups(step):
            self.end_generating(batches)  # The journal has lost a group since it began.
        self.begin_generating(batches, step)
        if generation := self._generations.pop(batches, None):
            with self._training_early(batches, step):
                generation.wait_for(step)
            self._generations[batches] = generation
            if generation.is_over or self._run.plan.request.colocated:
                self.end_generating(batches)

    def end_generating(self, batches: Batches) -> None:
        """Frees the engines: partial rollouts are paused, and others are waited for."""
        if generation := self._generations.pop(batches, None):
            generation.end()

    def score(self, batches: Batches, step: int) -> None:
        """Waits until all that is generated is scored."""
        if not batches.unscored(step):
            return
        began, scoring = awake(), self._scoring(batches, step)
        with self._training_early(batches, step):
            self._scorers.finish(scoring)
        batches.journal.add_scores(step, scoring.scores, self._run.inputs.rewards.fingerprint, awake() - began)
        del self._scorings[batches, step]
        for warning in scoring.outcome.warnings:
            self._run.log.warn(warning)

    def teach(self, batches: Batches, step: int) -> None:
        """Waits until the teacher has scored all that needs it."""
        if not ((groups := batches.lacking_teacher_scores(step)) and (teacher := self._run.inputs.teacher)):
            return
        began, folder, entry = awake(), batches.journal.commits(step), batches.entry(step)
        assert entry
        with writing_to(folder):
            folder.mkdir(exist_ok=True)
        self._compactions.expect(batches, step)
        if self._run.plan.device == "cuda" and self._run.plan.request.colocated and not self._run.plan.request.teacher:
            self._manager.call_each("score", self._manager.engines, lambda engine, _: engine.release_cache())
        scored = teacher_scores(self._manager, teacher.folder, folder, groups, entry.stamp)
        self._run.require_the_same_model()
        batches.journal.add_commit(step, scored, entry.stamp, awake() - began, "teach")

    def take_occupancy(self) -> dict[str, float]:
        """The metric, for the rollouts that were decoded since the last call."""
        counts = self._occupancy
        metric = {"time/decode_occupancy": counts.tokens / counts.slots} if counts.slots else {}
        counts.tokens = counts.slots = 0
        return metric

    def forget(self) -> None:
        """Drops the work under way, once the workers are released. What they have finished is in the journal."""
        self._generations, self._scorings, self._scorers = {}, {}, Scorers(self._manager, self._context)

    def _write_demonstrations(self, batches: Batches, step: int) -> None:
        if not (missing := batches.missing(step)):
            return
        began, is_held_out = awake(), batches is not self._run.rollouts
        job = GenerationJob(
            new_handouts(batches.journal.commits(step), "assignments"), batches.stamp(step), batches.sampling
        )
        positions = write_handouts(job.assignments, map(batches.assignment, missing))
        groups = self._recovery.write_demonstrations(job, positions, with_logprobs=is_held_out)
        self._compactions.expect(batches, step)
        batches.journal.add_commit(step, groups, job.stamp, awake() - began)

    def _training_early(self, batches: Batches, step: int) -> AbstractContextManager[None]:
        def offer() -> None:
            if scoring := self._scorings.get((batches, step)):
                self._recovery.train_early(step, scoring.scored.values())

        is_early = batches is self._run.rollouts and self._run.schedule.accumulates_early
        return self._manager.meanwhile(offer) if is_early else nullcontext()

    def _scoring(self, batches: Batches, step: int) -> Scoring:
        if (batches, step) not in self._scorings:
            unscored, rewards = batches.unscored(step), self._run.inputs.rewards
            groups, copies = len(unscored) + batches.lacking(step), batches.sampling.completions
            expected = {data_set: math.ceil(groups * share) * copies for data_set, share in batches.shares.items()}
            self._compactions.expect(batches, step)
            folder, context = batches.journal.commits(step), batches.scoring_context(step)
            scoring = Scoring(folder, context, batches.data, rewards, expected, groups * copies)
            scoring.add(unscored)
            self._scorings[batches, step] = scoring
        return self._scorings[batches, step]

    def _record(self, batches: Batches, stamp: Stamp, commit: Commit) -> None:
        scoring, groups = self._scoring(batches, commit.step), batches.journal.move_commit(commit.step, commit.groups)
        batches.journal.add_commit(commit.step, groups, stamp, commit.seconds)
        scoring.add(groups)
        self._scorers.dispatch(scoring)

    def _save(
        self, batches: PartialBatches, stamp: Stamp, snapshots: Mapping[GroupId, Snapshot], commits: Sequence[Commit]
    ) -> None:
        moved = [one._replace(groups=batches.journal.move_commit(one.step, one.groups)) for one in commits]
        placed = [Placed(one.step, s.id, place.file, place.sha256) for one in moved for s, place in one.groups]
        batches.save_backlog(stamp, snapshots, placed)
        for commit in moved:
            self._record(batches, stamp, commit)
