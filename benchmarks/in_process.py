"""A worker in this process, which takes and gives groups in memory. They still pass through a journal."""

import itertools
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from checkpoints.journal.entry import Location, Stamp
from checkpoints.journal.group_files import write_commit
from checkpoints.journal.handouts import new_handouts, write_handouts
from checkpoints.journal.journal import Journal
from gpu.generators.jobs import GenerationJob
from gpu.workers.model_worker import ModelWorker
from grpo.algorithm.batch import GroupPart, replica_shares
from grpo.algorithm.rollouts import Assignment, Group, Sampling
from grpo.algorithm.summaries import summary_of


class InProcessWorker(ModelWorker):
    _files = itertools.count()

    def generate_groups(self, version: int, assignments: Sequence[Assignment], sampling: Sampling) -> list[Group]:
        handouts = new_handouts(self._journal.commits(0), "assignments")
        job = GenerationJob(handouts, Stamp(version, ""), sampling)
        positions, stored = write_handouts(handouts, assignments), []
        while len(stored) < len(assignments) and (progress := self.generate(job, positions, False)):
            positions, stored = [], stored + progress.committed
        return sorted(self._journal.read_groups(stored), key=lambda group: group.id)

    def train_on(self, step: int, groups: Sequence[Group]) -> dict[str, float]:
        stored = write_commit(self._journal.folder, f"{next(self._files)}.parquet", groups, Stamp(step - 1, ""))
        locations = {summary.id: location for summary, location in stored}
        (share,) = replica_shares([*map(summary_of, groups)], self._plan.recipe)
        located: list[list[tuple[GroupPart, Location]]] = [[(p, locations[p.id]) for p in parts] for parts in share]
        return self.train(step, self._journal.folder, located)

    @cached_property
    def _journal(self) -> Journal:
        self._scratch = tempfile.TemporaryDirectory(prefix="grpoflow-journal-")
        return Journal(Path(self._scratch.name))
