"""Deals groups to the engines, as each has room, and has what they commit recorded.

An engine that is lost costs only its unfinished groups, which the others take.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from checkpoints.journal.entry import Stamp, StoredGroup
from checkpoints.journal.handouts import new_handouts, write_handouts
from checkpoints.journal.snapshots import Snapshot
from gpu.cluster.context import RunContext
from gpu.generators.jobs import GenerationJob, Progress
from gpu.refit.coordination import ModelWorkerGroup
from gpu.workers.groups import Pending
from gpu.workers.manager import WorkerManager
from grpo.algorithm.batch import losses_allowed
from grpo.algorithm.rollouts import Assignment, GroupId, Sampling
from grpo.clock import awake
from grpo.errors import EnvironmentFailed, PermanentError
from grpo.planning.intake import Intake, Wave


class Commit(NamedTuple):
    step: int
    """The one that is to train on it."""
    groups: list[StoredGroup]
    seconds: float
    """Since the commit before."""


@dataclass
class Occupancy:
    """The tokens that engines have drawn, and those that they had the slots for meanwhile."""

    tokens: int = 0
    slots: int = 0


class Generation:
    """All that one version of the policy samples."""

    def __init__(
        self,
        manager: WorkerManager,
        run: RunContext,
        intake: Intake,
        on_commit: Callable[[Commit], None],
        occupancy: Occupancy,
    ) -> None:
        self._manager, self._plan, self._listener = manager, run.plan, run.listener
        self._intake, self._on_commit, self._occupancy = intake, on_commit, occupancy
        self._waiting = deque(intake.waves)
        self._taken: dict[ModelWorkerGroup, list[Wave]] = {}
        self._room: dict[ModelWorkerGroup, int] = {}
        self._polls: dict[ModelWorkerGroup, Pending[Progress | None]] = {}
        self._lost_episodes = 0
        self.fault: Exception | None = None

    @property
    def is_over(self) -> bool:
        return not self._intake.free.total()

    def lacks_groups(self, step: int) -> bool:
        return self._intake.free[step] > 0

    def begin(
        self,
        engines: Sequence[ModelWorkerGroup],
        folder: Path,
        stamp: Stamp,
        sampling: Sampling,
        assignment: Callable[[GroupId], Assignment],
    ) -> None:
        """Returns at once."""
        groups, file = [group for wave in self._waiting for group in wave], new_handouts(folder, "assignments")
        self._positions = dict(
            zip(groups, write_handouts(file, self._for_engines(map(assignment, groups))), strict=True)
        )
        self._job = GenerationJob(file, stamp, sampling)
        self._taken = {engine: [] for engine in engines}
        self._began = self._last_commit = awake()
        self._deal_first()

    def wait_for(self, step: int) -> None:
        """Until all the step's groups are committed."""
        self._wait(lambda: list(self._polls.values()) if self.lacks_groups(step) else [])
        if step in self._intake.free:
            self._manager.succeeded(self._kind, self._began, is_whole=self._intake.is_whole)

    def end(self) -> None:
        """Waits until the engines are free for other work, or for a refit."""
        self._wait(lambda: list(self._polls.values()))

    @property
    def _kind(self) -> tuple[str, Path]:
        return "generate", self._job.assignments.parents[1]

    @property
    def _slots(self) -> int:
        """How many completions an engine decodes at once at most."""
        share = math.ceil(self._intake.usual_size / self._plan.engines) * self._job.sampling.completions
        return min(share, self._plan.rows_of_an_engine)

    def _wait(self, awaited: Callable[[], Sequence[Pending[Any]]]) -> None:
        try:
            self._manager.wait("generate", self._kind, lambda: [] if self.fault else awaited())
        except Exception as overrun:
            self.fault = overrun
        if self.fault:
            for engine in [engine for engine, waves in self._taken.items() if waves]:
                self._manager.drop(engine)  # It would go on with groups that a retry hands out again.
            raise self.fault

    def _for_engines(self, assignments: Iterable[Assignment]) -> Iterable[Assignment]:
        """Of a row's columns, which may hold megabytes of test cases, only an environment or an agent has any use."""
        recipe = self._plan.recipe
        played = {one.id for one in recipe.sets if recipe.agent or one.environment}
        return (
            one if one.problem.set in played else replace(one, problem=replace(one.problem, columns={}))
            for one in assignments
        )

    def _deal_first(self) -> None:
        plan, copies = self._plan, self._job.sampling.completions
        self._room = dict.fromkeys(self._taken, 1 if plan.decodes_in_waves else plan.completions_in_an_engine // copies)
        self._deal()

    def _deal(self) -> None:
        new: dict[ModelWorkerGroup, list[Wave]] = {engine: [] for engine in self._taken if engine not in self._polls}
        while self._waiting and (with_room := [engine for engine in new if len(new[engine]) < self._room[engine]]):
            for engine in with_room[: len(self._waiting)]:
                new[engine].append(self._waiting.popleft())
        for engine, waves in new.items():
            if waves or self._taken[engine]:
                self._poll(engine, waves)

    def _poll(self, engine: ModelWorkerGroup, waves: Sequence[Wave], snapshots: Sequence[Snapshot] = ()) -> None:
        self._taken[engine] += waves
        job, has_more = self._job, bool(self._waiting)
        positions = [self._positions[group] for wave in waves for group in wave]
        self._polls[engine] = self._manager.submit(
            engine, lambda worker, _: worker.generate(job, positions, has_more, snapshots), self._after_poll
        )

    def _after_poll(self, poll: Pending[Progress | None]) -> None:
        del self._polls[poll.group]
        self._go_on(self._commits_in(poll))

    def _go_on(self, commits: Sequence[Commit]) -> None:
        if not self.fault:
            self._deal()  # First, so that the engine does not wait for the ledger.
        self._record(commits)

    def _record(self, commits: Sequence[Commit]) -> None:
        try:
            for commit in commits:
                self._on_commit(commit)
        except Exception as fault:  # It belongs to this stage, and not to the one whose wait is under way.
            self.fault = self.fault or fault

    def _commits_in(self, poll: Pending[Progress | None]) -> list[Commit]:
        engine = poll.group
        if poll.fault:
            self._after_loss(engine, poll.fault)
            return []
        progress = poll.results[0]
        assert progress
        self._room[engine] = progress.room
        for warning in progress.warnings:
            self._listener.warn_once(warning)
        self._occupancy.tokens += progress.tokens
        self._occupancy.slots += progress.steps * self._slots
        self._lost_episodes += len(progress.losses)
        if progress.losses and self._lost_episodes > self._losses_allowed():
            self.fault = self.fault or EnvironmentFailed(  # Its groups are not recorded, and so played again.
                f"{self._lost_episodes} episodes have lost their environment, which is over a tenth. "
                f"{progress.losses[-1]}. `turns.timeout` sets the time that a call has."
            )
            return []
        finished = {group.summary.id for group in progress.committed}
        self._taken[engine] = [wave for wave in self._taken[engine] if wave[0] not in finished]
        return [self._placed(list(groups)) for _, groups in groupby(progress.committed, lambda one: one.location.file)]

    def _losses_allowed(self) -> int:
        """With partial rollouts, more than a step's groups may have begun."""
        begun, copies = len(self._positions) - sum(map(len, self._waiting)), self._job.sampling.completions
        return losses_allowed(max(begun, self._intake.usual_size) * copies, copies)

    def _placed(self, groups: list[StoredGroup]) -> Commit:
        (step,) = {self._intake.place(group.summary.id) for group in groups}
        began, self._last_commit = self._last_commit, awake()
        return Commit(step, groups, self._last_commit - began)

    def _after_loss(self, engine: ModelWorkerGroup, fault: Exception) -> None:
        self._waiting.extendleft(reversed(self._taken.pop(engine)))
        if isinstance(fault, PermanentError) or not any(map(self._manager.has, self._taken)):
            self.fault = self.fault or fault
        elif not self.fault:
            self._listener.note_fault(fault)
