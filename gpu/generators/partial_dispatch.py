"""A generation with partial rollouts: its unfinished groups are saved, paused for the refit, and taken up by the next.

Colocated engines on a CPU run in lockstep, since there the course of a batch changes its rounding. Their reports are
read in a fixed order, nothing counts before the pause, and after any loss the step is generated again as it was.
"""

from collections.abc import Callable, Mapping, Sequence

from checkpoints.journal.snapshots import Snapshot
from gpu.cluster.context import RunContext
from gpu.generators.dispatch import Commit, Generation, Occupancy
from gpu.generators.jobs import Progress
from gpu.refit.coordination import ModelWorkerGroup
from gpu.workers.groups import Pending
from gpu.workers.manager import WorkerManager
from grpo.algorithm.rollouts import GroupId
from grpo.clock import awake
from grpo.errors import PermanentError
from grpo.planning.intake import Intake, Wave

_SECONDS_BETWEEN_SAVES = 50


class PartialGeneration(Generation):
    def __init__(
        self,
        manager: WorkerManager,
        run: RunContext,
        intake: Intake,
        on_commit: Callable[[Commit], None],
        occupancy: Occupancy,
        snapshots: Mapping[GroupId, Snapshot],
        on_save: Callable[[Mapping[GroupId, Snapshot], Sequence[Commit]], None],
    ) -> None:
        """`on_save` gets all unfinished groups, and the commits that count only together with them."""
        super().__init__(manager, run, intake, on_commit, occupancy)
        self._snapshots, self._on_save, self._next_step = dict(snapshots), on_save, min(intake.free)
        self._reports: list[Pending[Progress | None]] = []
        self._held: list[Commit] = []
        self._saved: dict[ModelWorkerGroup, float] = {}
        self._is_ending = False

    def end(self) -> None:
        self._is_ending = True
        super().end()
        busy = [engine for engine, waves in self._taken.items() if waves]
        pauses = [self._save(engine, pauses=True) for engine in busy]
        self._wait(lambda: [pause for pause in pauses if not pause.is_over])
        self._on_save(self._snapshots, self._held)

    @property
    def _slots(self) -> int:
        return min(self._plan.completions_in_flight, self._plan.rows_of_an_engine)

    def _deal_first(self) -> None:
        """A paused group goes back to its engine, which may still have its episodes' processes."""
        self._room = dict.fromkeys(self._taken, self._plan.completions_in_flight // self._job.sampling.completions)
        own: dict[int, list[Wave]] = {engine.index: [] for engine in self._taken}
        for wave in [wave for wave in self._waiting if wave[0] in self._snapshots]:
            if (index := self._snapshots[wave[0]].engine) in own:
                own[index].append(wave)
                self._waiting.remove(wave)
        for engine in self._taken:
            if own[engine.index]:
                self._poll(engine, own[engine.index])
        self._deal()

    def _deal(self) -> None:
        trainers_wait = self._plan.request.colocated and not self.lacks_groups(self._next_step)
        if not (self._is_ending or trainers_wait):
            super()._deal()

    def _poll(self, engine: ModelWorkerGroup, waves: Sequence[Wave], snapshots: Sequence[Snapshot] = ()) -> None:
        is_due = awake() > self._saved.setdefault(engine, awake()) + _SECONDS_BETWEEN_SAVES
        if is_due and self._taken[engine] and not self._plan.in_lockstep:
            self._save(engine, pauses=False)
        super()._poll(engine, waves, [self._snapshots[group] for (group,) in waves if group in self._snapshots])

    def _after_poll(self, poll: Pending[Progress | None]) -> None:
        del self._polls[poll.group]
        self._reports.append(poll)
        if poll.fault or not (self._plan.in_lockstep and self._polls):
            reports, self._reports = sorted(self._reports, key=lambda one: one.group.index), []
            self._go_on([commit for report in reports for commit in self._commits_in(report)])

    def _record(self, commits: Sequence[Commit]) -> None:
        for commit in commits:
            self._snapshots.pop(commit.groups[0].summary.id, None)
        if self._plan.in_lockstep:
            self._held += commits
        else:
            super()._record(commits)

    def _after_loss(self, engine: ModelWorkerGroup, fault: Exception) -> None:
        self.fault = self.fault or (fault if self._plan.in_lockstep else None)
        super()._after_loss(engine, fault)

    def _save(self, engine: ModelWorkerGroup, *, pauses: bool) -> Pending[list[Snapshot]]:
        self._saved[engine] = awake()
        return self._manager.submit(engine, lambda worker, _: worker.save_unfinished(pauses), self._after_save)

    def _after_save(self, save: Pending[list[Snapshot]]) -> None:
        if save.fault:  # Its groups go on from the save before.
            if self._plan.in_lockstep or isinstance(save.fault, PermanentError):
                self.fault = self.fault or save.fault
            elif self._is_ending:
                self._listener.note_fault(save.fault)
            return
        self._snapshots |= {one.id: one._replace(engine=save.group.index) for one in save.results[0]}
        try:
            if not (self._is_ending or self.fault):
                self._on_save(self._snapshots, ())
        except Exception as fault:  # It belongs to this stage, and not to the one whose wait is under way.
            self.fault = fault
