"""Training batches with `rollout.partial`: a step has the groups that finished first, whatever their ids."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from checkpoints.journal.backlog import Index, Placed
from checkpoints.journal.entry import Stamp
from checkpoints.journal.group_files import read_entry
from checkpoints.journal.snapshots import Snapshot
from checkpoints.store import read_manifest
from grpo.algorithm.rollouts import GroupId
from grpo.errors import Damaged
from grpo.planning.intake import FirstFinished, Intake, groups_in_turn, untrained_groups
from tasks.batches import TrainingBatches


class PartialBatches(TrainingBatches):
    snapshots: Mapping[GroupId, Snapshot]
    """Of the groups that the latest `intake` resumes."""
    _settled: tuple[int, frozenset[GroupId]] | None = None
    _is_verified = False

    def lacking(self, step: int) -> int:
        return self._recipe.rollout.prompts - len(self._groups_of(step))

    def has_gaps(self, step: int) -> bool:
        return 0 < self.lacking(step) < self._recipe.rollout.prompts

    def version(self, step: int) -> int:
        return self._log.record.step

    def stamp(self, step: int) -> Stamp:
        return Stamp(self.version(step), self.settings, environment=self._environment)

    def workspace(self, intake: Intake) -> Path:
        return self.journal.backlog.folder

    def intake(self, step: int) -> FirstFinished | None:
        """For all steps that may train on what is sampled now."""
        version, staleness, index = self.version(step), self._recipe.rollout.staleness, self._open_backlog()
        window = range(version + 1, min(version + 1 + staleness, self._recipe.steps) + 1)
        free = {later: self.lacking(later) for later in filter(self._schedule.trains_at, window)}
        if not (free.get(step) if self._recipe.generator.colocated else any(free.values())):
            return None
        placed = {group for later in free for group in self._groups_of(later)}
        untrained = untrained_groups(self._recipe, version, self.out_of_turn(version))
        last_steps = {group: one.oldest_version + 1 + staleness for group, one in index.snapshots.items()}
        intake = FirstFinished(
            self._recipe.rollout.prompts, free, (group for group in untrained if group not in placed), last_steps
        )
        self.snapshots = {group: index.snapshots[group] for group in intake.resumed}
        return intake

    def out_of_turn(self, step: int) -> frozenset[GroupId]:
        since, groups = self._settled if self._settled and self._settled[0] <= step else self._of_checkpoint(step)
        for later in filter(self._schedule.trains_at, range(since + 1, step + 1)):
            groups ^= {*groups_in_turn(self._recipe, later)} ^ self._groups_of(later)
        self._settled = step, groups
        return groups

    def save_backlog(self, stamp: Stamp, snapshots: Mapping[GroupId, Snapshot], placed: Sequence[Placed]) -> None:
        self.journal.backlog.write(Index(stamp, dict(snapshots), placed))

    def _groups_of(self, step: int) -> set[GroupId]:
        entry = self.entry(step)
        return {summary.id for summary in entry.summaries} if entry else set()

    def _of_checkpoint(self, step: int) -> tuple[int, frozenset[GroupId]]:
        store = self._folder.checkpoints
        if not (saved := max((at for at in store.steps() if at <= step), default=0)):
            return 0, frozenset()
        manifest = read_manifest(store.path(saved))
        has_same_ids = manifest.recipe.rollout.prompts == self._recipe.rollout.prompts
        return saved, frozenset(manifest.out_of_turn if has_same_ids else ())

    def _open_backlog(self) -> Index:
        """An empty one, if it is damaged or no longer fits the run."""
        backlog, now = self.journal.backlog, self.stamp(0)
        try:
            index = backlog.read() or Index(now)
            backlog.verify(() if self._is_verified else index.snapshots.values())
            then, self._is_verified = index.stamp, True
            if (then.settings, then.environment) == (now.settings, now.environment) and then.version <= now.version:
                self._complete(index)
                backlog.sweep()
                return index
            reason: object = "The settings, the tools or the environment have changed."
        except Damaged as damage:
            reason = damage
        self._folder.set_aside(backlog.folder, reason)
        return Index(now)

    def _complete(self, index: Index) -> None:
        """Gives the steps' ledgers the commits that a kill has kept from them."""
        for step, group, file, sha256 in index.placed:
            if not self.is_applied(step) and self.lacking(step) and group not in self._groups_of(step):
                with suppress(Damaged):  # Its step has been set aside, and the group is generated again.
                    self.journal.add_commit(step, read_entry(self.journal.folder, file, sha256).groups, index.stamp, 0)
