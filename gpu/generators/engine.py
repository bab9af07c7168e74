"""An engine takes groups while it decodes others, and commits those that are finished to the journal.

Its ranks get the same calls in the same order, and only counts decide what they do, so they stay in step.
"""

import math
from collections.abc import Sequence
from itertools import groupby

from checkpoints.journal.entry import StoredGroup
from checkpoints.journal.group_files import new_commit, new_file_name
from checkpoints.journal.handouts import read_handout
from checkpoints.journal.snapshots import Snapshot, read_snapshot, write_snapshots
from gpu.environments.pool import EnvironmentPool
from gpu.generators.jobs import GenerationJob, Progress
from gpu.generators.protocol import Generator
from gpu.generators.rollout import Rollout
from grpo.algorithm.rollouts import Group
from grpo.data.tokenizer import Tokenizer
from grpo.planning.plan import Plan, prompt_limit

# A GPU waits while its engine reports to the flow, so it decodes this many tokens in between.
_STEPS_A_POLL = 32


class Engine:
    def __init__(
        self, generator: Generator, tokenizer: Tokenizer, environments: EnvironmentPool, plan: Plan, writer: str | None
    ) -> None:
        """`writer` names its files. Of an engine's ranks, only the first has one."""
        self.generator, self._tokenizer, self.environments = generator, tokenizer, environments
        self._plan, self._writer = plan, writer
        self._job: GenerationJob | None = None

    def submit(self, job: GenerationJob, positions: Sequence[int], snapshots: Sequence[Snapshot] = ()) -> None:
        """Adds the groups at those positions in the job's handouts. An earlier job must be finished or paused."""
        self._in_waves = self._plan.decodes_in_waves and not job.sampling.may_pause
        if job != self._job or (self._in_waves and positions):
            self._job = job
            self._rollout = Rollout(
                self.generator,
                self._tokenizer,
                job.sampling,
                self.environments,
                job.stamp.version,
                awaits_all_calls=self._plan.device == "cpu",
                longest_request=prompt_limit(self._plan.recipe, self._plan.architecture),
            )
        begun = {snapshot.id: read_snapshot(job.assignments.parent, snapshot) for snapshot in snapshots}
        self._rollout.add((read_handout(job.assignments, position) for position in positions), begun)
        self._rollout.admit()

    def poll(self, *, has_more: bool) -> Progress:
        """Decodes until there is something to commit or, if the flow `has_more` groups, room for them."""
        assert self._job
        rollout, stream = self._rollout, self._rollout.stream
        steps, tokens = stream.steps, stream.tokens
        # The completions of a resumed group that have ended leave room at once.
        must_report = self._job.sampling.may_pause and has_more and self._room()
        finished: list[Group] = []
        while rollout.is_busy and not must_report:
            finished += rollout.advance()
            has_news = bool(finished or (has_more and self._room()))
            must_report = self._must_report(stream.steps - steps, has_news=has_news)
        losses = rollout.take_losses()
        counts = stream.steps - steps, stream.tokens - tokens
        return Progress(self._commit(finished), self._room(), losses, *counts, sorted(rollout.warnings))

    def save_unfinished(self, *, pauses: bool) -> list[Snapshot]:
        """After a pause, the engine has forgotten its groups, and can be refitted."""
        assert self._job
        folder, groups = self._job.assignments.parent, self._rollout.pause() if pauses else self._rollout.snapshot()
        self._job = None if pauses else self._job
        return write_snapshots(folder / new_file_name(self._writer), groups) if groups and self._writer else []

    def _must_report(self, steps: int, *, has_news: bool) -> bool:
        assert self._job
        if self._job.sampling.may_pause:  # The flow can pause it only between two polls.
            return steps >= _STEPS_A_POLL or (has_news and self._plan.device == "cpu")
        return not self._in_waves and steps >= _STEPS_A_POLL and has_news

    def _room(self) -> int:
        assert self._job
        sampling, unfinished = self._job.sampling, self._rollout.unfinished
        if sampling.may_pause:
            return max(self._plan.completions_in_flight - unfinished, 0) // sampling.completions
        if self._in_waves:
            return int(not self._rollout.is_busy)
        return max(math.ceil((self._plan.completions_in_an_engine - unfinished) / sampling.completions), 0)

    def _commit(self, groups: list[Group]) -> list[StoredGroup]:
        """The groups in one file are for one step. With partial rollouts, only the flow knows which those are."""
        assert self._job
        folder, stamp, is_partial = self._job.assignments.parent, self._job.stamp, self._job.sampling.may_pause
        groups = groups if is_partial else sorted(groups, key=lambda group: group.id)
        files = groupby(groups if self._writer else (), lambda group: group.id if is_partial else group.id.step)
        return [stored for _, own in files for stored in new_commit(folder, str(self._writer), list(own), stamp)]
