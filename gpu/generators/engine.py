"""An engine takes groups while it decodes others, and commits those that are finished to the journal.

Its ranks get the same calls in the same order, and only counts decide what they do, so they stay in step.
"""

import itertools
import math
import uuid
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from checkpoints.journal.entry import StoredGroup
from checkpoints.journal.group_files import write_commit
from checkpoints.journal.handouts import read_handout
from gpu.environments.pool import EnvironmentPool
from gpu.generators.jobs import GenerationJob, Progress
from gpu.generators.protocol import Generator
from gpu.generators.rollout import Rollout
from grpo.algorithm.rollouts import Group
from grpo.data.tokenizer import Tokenizer
from grpo.planning.plan import Plan

# The GPU waits while the engine reports to the flow, so it decodes at least this many tokens in between.
_LEAST_STEPS_A_POLL = 32


class Engine:
    def __init__(
        self, generator: Generator, tokenizer: Tokenizer, environments: EnvironmentPool, plan: Plan, writer: str | None
    ) -> None:
        """`writer` names its commits. Of an engine's ranks, only the first has one."""
        self.generator, self._tokenizer, self.environments = generator, tokenizer, environments
        self._plan, self._writer = plan, writer
        self._job: GenerationJob | None = None

    def submit(self, job: GenerationJob, positions: Sequence[int]) -> None:
        """Adds the groups at those positions in the job's handouts. An earlier job must be finished."""
        if job != self._job or (self._plan.decodes_in_waves and positions):
            self._job = job
            self._rollout = Rollout(
                self.generator,
                self._tokenizer,
                job.sampling,
                self.environments,
                awaits_all_calls=self._plan.device == "cpu",
            )
        self._rollout.add(read_handout(job.assignments, position) for position in positions)

    def poll(self, *, has_more: bool) -> Progress:
        """Decodes until there is something to commit or, if the flow `has_more` groups, room for them."""
        finished: list[Group] = []
        for steps in itertools.count(1):
            finished += self._rollout.advance()
            may_pause = not self._plan.decodes_in_waves and steps >= _LEAST_STEPS_A_POLL
            if not self._rollout.is_busy or (may_pause and (finished or (has_more and self._room()))):
                break
        return Progress(self._commit(finished), self._room(), self._rollout.take_losses())

    def _room(self) -> int:
        assert self._job
        if self._plan.decodes_in_waves:
            return int(not self._rollout.is_busy)
        free = self._plan.completions_in_an_engine - self._rollout.unfinished
        return max(math.ceil(free / self._job.sampling.completions), 0)

    def _commit(self, groups: list[Group]) -> list[StoredGroup]:
        assert self._job
        if not (groups and self._writer):
            return []
        folder, stamp = self._job.assignments.parent, self._job.stamp
        groups = [_with_version(group, stamp.version) for group in sorted(groups, key=lambda group: group.id)]
        file = f"{folder.name}/{self._writer}-{uuid.uuid4().hex[:8]}.parquet"
        return write_commit(folder.parent, file, groups, stamp)


def _with_version(group: Group, version: int) -> Group:
    versions = (replace(c, versions=np.full(len(c.ids), version, np.int32)) for c in group.completions)
    return replace(group, completions=tuple(versions))
