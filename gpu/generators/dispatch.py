"""Deals a round's groups to the engines, as each has room, and has what they commit recorded.

An engine that is lost costs only its unfinished groups, which the others take.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from checkpoints.journal.entry import Stamp, StoredGroup
from checkpoints.journal.handouts import new_handouts, write_handouts
from gpu.cluster.context import RunContext
from gpu.generators.jobs import GenerationJob, Progress
from gpu.refit.coordination import ModelWorkerGroup
from gpu.workers.groups import Pending
from gpu.workers.manager import WorkerManager
from grpo.algorithm.batch import losses_allowed
from grpo.algorithm.rollouts import Assignment, GroupId, Sampling
from grpo.clock import awake
from grpo.errors import EnvironmentFailed, PermanentError
from grpo.planning.schedule import in_waves

Wave = Sequence[GroupId]


class Generation:
    def __init__(
        self,
        manager: WorkerManager,
        run: RunContext,
        on_commit: Callable[[list[StoredGroup], float], None],
    ) -> None:
        """`on_commit` gets each commit's groups, and the seconds since the one before."""
        self._manager, self._plan, self._listener, self._on_commit = manager, run.plan, run.listener, on_commit
        self._waiting: deque[Wave] = deque()
        self._taken: dict[ModelWorkerGroup, list[Wave]] = {}
        self._room: dict[ModelWorkerGroup, int] = {}
        self._polls: dict[ModelWorkerGroup, Pending[Progress | None]] = {}
        self._lost_episodes = 0
        self.fault: Exception | None = None

    def begin(
        self,
        engines: Sequence[ModelWorkerGroup],
        folder: Path,
        stamp: Stamp,
        sampling: Sampling,
        round: Sequence[GroupId],
        missing: Collection[GroupId],
        assignment: Callable[[GroupId], Assignment],
    ) -> None:
        """Returns at once. The waves are cut from the whole `round`, so that a repeated one is as it was."""
        plan, copies, wanted = self._plan, sampling.completions, set(missing)
        waves = in_waves(round, plan.groups_in_a_wave(copies), plan.engines)
        self._waiting.extend(own for wave in waves if (own := [group for group in wave if group in wanted]))
        groups, file = [group for wave in self._waiting for group in wave], new_handouts(folder, "assignments")
        self._positions = dict(
            zip(groups, write_handouts(file, self._for_engines(map(assignment, groups))), strict=True)
        )
        self._job, self._is_whole_round = GenerationJob(file, stamp, sampling), len(groups) == len(round)
        self._losses_allowed = losses_allowed(len(round) * copies, copies)
        self._room = dict.fromkeys(engines, 1 if plan.decodes_in_waves else plan.completions_in_an_engine // copies)
        self._taken = {engine: [] for engine in engines}
        self._began = self._last_commit = awake()
        self._dispatch()

    def finish(self) -> None:
        """Waits until every group is committed."""
        kind = "generate", self._job.assignments.parents[1]
        try:
            self._manager.wait("generate", kind, lambda: [] if self.fault else list(self._polls.values()))
        except Exception as overrun:
            self.fault = overrun
        if self.fault:
            for engine in [engine for engine, waves in self._taken.items() if waves]:
                self._manager.drop(engine)  # It would go on with groups that a retry hands out again.
            raise self.fault
        if self._is_whole_round:
            self._manager.succeeded(kind, self._began)

    def _for_engines(self, assignments: Iterable[Assignment]) -> Iterable[Assignment]:
        """Of a row's columns, which may hold megabytes of test cases, only an environment has any use."""
        if self._plan.recipe.environment:
            return assignments
        return (replace(one, problem=replace(one.problem, columns={})) for one in assignments)

    def _dispatch(self) -> None:
        new: dict[ModelWorkerGroup, list[Wave]] = {engine: [] for engine in self._taken if engine not in self._polls}
        while self._waiting and (with_room := [engine for engine in new if len(new[engine]) < self._room[engine]]):
            for engine in with_room[: len(self._waiting)]:
                new[engine].append(self._waiting.popleft())
        for engine, waves in new.items():
            self._taken[engine] += waves
            if self._taken[engine]:
                self._poll(engine, [self._positions[group] for wave in waves for group in wave])

    def _poll(self, engine: ModelWorkerGroup, positions: list[int]) -> None:
        job, has_more = self._job, bool(self._waiting)
        self._polls[engine] = self._manager.submit(
            engine, lambda worker, _: worker.generate(job, positions, has_more), self._after_poll
        )

    def _after_poll(self, poll: Pending[Progress | None]) -> None:
        engine = poll.group
        del self._polls[engine]
        if poll.fault:
            self._after_loss(engine, poll.fault)
            return
        assert poll.results[0]
        committed, self._room[engine], losses = poll.results[0]
        self._lost_episodes += len(losses)
        if losses and self._lost_episodes > self._losses_allowed:  # Its groups are not recorded, and so played again.
            self.fault = self.fault or EnvironmentFailed(
                f"{self._lost_episodes} episodes have lost their environment, which is over a tenth. "
                f"{losses[-1]}. `turns.timeout` sets the time that a call has."
            )
            return
        finished = {group.summary.id for group in committed}
        self._taken[engine] = [wave for wave in self._taken[engine] if wave[0] not in finished]
        if not self.fault:
            self._dispatch()  # First, so that the engine does not wait for the ledger.
        if committed:
            began, self._last_commit = self._last_commit, awake()
            try:
                self._on_commit(committed, self._last_commit - began)
            except Exception as fault:  # It belongs to this stage, and not to the one whose wait is under way.
                self.fault = self.fault or fault

    def _after_loss(self, engine: ModelWorkerGroup, fault: Exception) -> None:
        self._waiting.extendleft(reversed(self._taken.pop(engine)))
        if isinstance(fault, PermanentError) or not any(map(self._manager.has, self._taken)):
            self.fault = self.fault or fault
        elif not self.fault:
            self._listener.note_fault(fault)
            self._dispatch()
