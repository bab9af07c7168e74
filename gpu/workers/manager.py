"""The run's live workers: calls them under time limits, and replaces those that fail.

Many calls can be under way at once. The flow has one thread, so every wait here also looks after all the others.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, get_args

from checkpoints.run_folder import Role, WorkerRecord
from gpu.cluster.actor import WorkerRaised
from gpu.cluster.calls import Invocation, invocation
from gpu.cluster.client import ClusterLost, OutOfTime, WorkerLost
from gpu.cluster.context import RunContext
from gpu.cluster.heartbeat import BEAT_SECONDS
from gpu.cluster.messages import Lane
from gpu.cluster.reservation import Reservation, WorkerSlot
from gpu.scorers.worker import ScoringWorker
from gpu.workers.groups import Pending, Result, Worker, WorkerGroup
from gpu.workers.launcher import WorkerLauncher
from gpu.workers.time_limits import Limit, TimeLimits
from grpo.clock import awake
from grpo.errors import PermanentError, RetriesSpent, Unavailable

if TYPE_CHECKING:
    from gpu.workers.model_worker import ModelWorker

_DEVICE_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink)|unspecified launch failure|CUDA-capable device|CUDA unknown error"
)


class WorkerManager:
    def __init__(self, run: RunContext) -> None:
        self._run, self._plan, self.reservation = run, run.plan, Reservation(run)
        self._groups: dict[tuple[Role, int], WorkerGroup[Any]] = {}
        self._pending: list[Pending[Any]] = []
        self._launcher = WorkerLauncher(run, self.reservation)
        self._limits = TimeLimits(run.plan.recipe.recovery.timeouts)
        self._life_checked = 0.0
        self._meanwhile: Callable[[], None] = lambda: None

    @property
    def trainers(self) -> "WorkerGroup[ModelWorker] | None":
        return self._groups.get(("trainer", 0))

    @property
    def teachers(self) -> "WorkerGroup[ModelWorker] | None":
        return self._groups.get(("teacher", 0))

    @property
    def engines(self) -> "list[WorkerGroup[ModelWorker]]":
        return self._of_role("trainer" if self._plan.shares_weights else "generator")

    @property
    def scorers(self) -> list[WorkerGroup[ScoringWorker]]:
        return self._of_role("scorer")

    def has(self, group: WorkerGroup[Any]) -> bool:
        return self._groups.get((group.role, group.index)) is group

    def fill(self, *roles: Role) -> None:
        """Starts the missing processes of those roles. The models load later, one role after the other."""
        roles = tuple(dict.fromkeys("trainer" if r == "generator" and self._plan.shares_weights else r for r in roles))
        try:
            cluster = self.reservation.open()
            vacant = [
                (role, at)
                for role in roles
                for at in range(self._launcher.count(role))
                if (role, at) not in self._groups
            ]
            new = self._launcher.launch(cluster, vacant) if vacant else []
        except Exception as fault:
            raise self._after_fault(fault, None)  # noqa: B904 (it is the fault itself, or has it as its cause)
        if new:
            self._groups |= {(group.role, group.index): group for group in new}
            self._build(new)

    def call(self, limit: Limit, group: WorkerGroup[Worker], call: Callable[[Worker, int], Result]) -> list[Result]:
        """`call` gets a stand-in for each worker, with its rank, and calls one of its methods."""
        return self.call_each(limit, [group], call)[0]

    def call_each(
        self, limit: Limit, groups: Sequence[WorkerGroup[Worker]], call: Callable[[Worker, int], Result]
    ) -> list[list[Result]]:
        """Waits for all, and then raises the first fault."""
        return self._results(limit, [self.submit(group, call) for group in groups])

    def call_first(self, limit: Limit, group: WorkerGroup[Worker], call: Callable[[Worker], Result]) -> Result:
        """Only the group's first rank."""
        result: Result = self._results(limit, [self.submit_first(group, call)])[0][0]
        return result

    def submit(
        self,
        group: WorkerGroup[Worker],
        call: Callable[[Worker, int], Result],
        then: Callable[[Pending[Result]], None] | None = None,
        *,
        lane: Lane | None = None,
    ) -> Pending[Result]:
        """Returns at once, and never raises: a fault is the call's outcome."""
        return self._submit(group, [invocation(call, rank) for rank in range(len(group.names))], then, lane)

    def submit_first(
        self,
        group: WorkerGroup[Worker],
        call: Callable[[Worker], Result],
        then: Callable[[Pending[Result]], None] | None = None,
        *,
        lane: Lane | None = None,
    ) -> Pending[Result]:
        return self._submit(group, [invocation(lambda worker, _: call(worker), 0)], then, lane)

    def finish(self, limit: Limit, calls: Sequence[Pending[Any]]) -> None:
        """Waits for all those calls, or until one has a fault, which it raises."""

        def awaited() -> list[Pending[Any]]:
            return [] if any(call.fault for call in calls) else [call for call in calls if not call.is_over]

        self._require_success(limit, calls, awaited)

    def wait(
        self, limit: Limit, kind: Hashable, awaited: Callable[[], Sequence[Pending[Any]]], began: float = 0
    ) -> None:
        """Until no call is `awaited`, or the time limit for that `kind` of work, since it `began`, is over."""
        began = began or awake()
        seconds = min(self._limits.seconds(limit, kind), self._run.clock.seconds_left() + awake() - began)
        self.poll()
        while late := awaited():
            self._run.require_to_go_on()
            if awake() > began + seconds:
                raise self._overrun(late, limit, kind, seconds)
            self._meanwhile()
            self.poll(waits=True)

    @contextmanager
    def meanwhile(self, work: Callable[[], None]) -> Iterator[None]:
        """In this block, each wait calls `work` whenever there may be news. It must return at once."""
        usual, self._meanwhile = self._meanwhile, work
        try:
            yield
        finally:
            self._meanwhile = usual

    def succeeded(self, kind: Hashable, began: float, *, is_whole: bool = True) -> None:
        """Sets later time limits by this work. A mere part of it would make them too short, and can only raise them."""
        self._limits.finished(kind, awake() - began, is_whole=is_whole)

    def poll(self, *, waits: bool = False) -> None:
        """Collects the finished calls, and runs their callbacks. With `waits`, it first waits briefly for a reply."""
        if waits and (cluster := self.reservation.cluster) and not any(call.fault for call in self._pending):
            try:
                cluster.receive()
            except ClusterLost as fault:
                self._after_fault(fault, None)
        checks_life = awake() > self._life_checked + BEAT_SECONDS
        self._life_checked = awake() if checks_life else self._life_checked
        for pending in list(self._pending):
            if pending.fault or self._has_ended(pending, checks_life):
                self._pending.remove(pending)
                pending.is_over = True
                if pending.then:
                    pending.then(pending)

    def drop(self, group: WorkerGroup[Any], cause: Exception | None = None) -> None:
        if not (self.has(group) and (cluster := self.reservation.cluster)):
            return
        del self._groups[group.role, group.index]
        self._fail_calls(group, cause or WorkerLost(group.names[0], "was stopped."))
        try:
            cluster.stop({name: record.pid for name, record in zip(group.names, group.records, strict=True)})
        except ClusterLost as fault:
            self._after_fault(fault, None)

    def release(self) -> None:
        try:
            if self._plan.recipe.cluster.kind == "ray":  # Its nodes live on, and must not keep a frozen worker.
                for group in list(self._groups.values()):
                    with suppress(Exception):
                        self.drop(group)
        finally:
            self._groups.clear()
            self._pending.clear()
            self.reservation.release()

    def _submit(
        self,
        group: WorkerGroup[Any],
        calls: Sequence[Invocation],
        then: Callable[[Pending[Any]], None] | None = None,
        lane: Lane | None = None,
    ) -> Pending[Any]:
        pending = Pending[Any](group, calls[0].method, then)
        if self.has(group) and (cluster := self.reservation.cluster):
            try:
                pending.ticket = cluster.submit(dict(zip(group.names, calls, strict=False)), lane=lane)
            except Exception as fault:
                pending.fault = self._after_fault(fault, group)
        else:
            pending.fault = WorkerLost(group.names[0], "is gone.")
        self._pending.append(pending)  # Only now, so that a signal leaves no call behind that was never sent.
        return pending

    def _results(self, limit: Limit, calls: Sequence[Pending[Any]]) -> list[list[Any]]:
        self._require_success(limit, calls, lambda: [call for call in calls if not call.is_over])
        return [call.results for call in calls]

    def _require_success(
        self, limit: Limit, calls: Sequence[Pending[Any]], awaited: Callable[[], Sequence[Pending[Any]]]
    ) -> None:
        began, kind = awake(), calls[0].method if calls else ""
        self.wait(limit, kind, awaited)
        if faults := [call.fault for call in calls if call.fault]:
            raise faults[0]
        self.succeeded(kind, began)

    def _has_ended(self, pending: Pending[Any], checks_life: bool) -> bool:
        cluster, ticket = self.reservation.cluster, pending.ticket
        assert cluster and ticket
        try:
            if (results := cluster.results(ticket)) is None:
                if checks_life:
                    cluster.require_life(ticket)
                return False
            raised = [(name, result) for name, result in results.items() if isinstance(result, Exception)]
            # One of our own faults tells more than what it made the other ranks raise.
            for name, error in sorted(raised, key=lambda pair: isinstance(pair[1], WorkerRaised)):
                self._blame(pending.group, name)
                raise _Raised(name, f"raised {error}") if isinstance(error, WorkerRaised) else error
            pending.results = [results[name] for name in ticket.workers]
        except Exception as fault:
            pending.fault = self._after_fault(fault, pending.group)
        return True

    def _overrun(self, late: Sequence[Pending[Any]], limit: Limit, kind: Hashable, seconds: float) -> Exception:
        faults = [
            self._after_fault(OutOfTime(next(iter(call.ticket.awaited), call.group.names[0]), seconds), call.group)
            for call in late
            if call.ticket and self.has(call.group)
        ] or [OutOfTime(late[0].group.names[0], seconds)]
        self._run.clock.require_time()
        if self._limits.overran_again(kind):
            return RetriesSpent(
                f"{faults[0]} So did the one before. If it is only slow, raise `recovery.timeouts.{limit}`."
            )
        return faults[0]

    def _after_fault(self, fault: Exception, group: WorkerGroup[Any] | None) -> Exception:
        """Drops what cannot be used again, and returns the fault by its true cause."""
        node = fault.node if isinstance(fault, ClusterLost) else None
        if isinstance(fault, WorkerLost) and group:
            slot = self._blame(group, fault.worker)
            node = slot.node if _points_at_its_node(fault) else None
            if self._plan.recipe.cluster.kind == "ray":  # While there still is a connection to kill it through.
                self.drop(group, fault)
        is_of_the_cluster = isinstance(fault, ClusterLost | WorkerLost | Unavailable)
        cause = self.reservation.after_fault(fault, node) if is_of_the_cluster else fault
        if cause is not fault:
            cause.__cause__ = fault
        if self.reservation.cluster is None:
            self._groups.clear()
            self._fail_calls(None, cause)
        # It may have stopped halfway through its work. Only a reward's own failure leaves its process sound.
        elif group and not (group.role == "scorer" and isinstance(fault, PermanentError)):
            self.drop(group, cause)
        return cause

    def _fail_calls(self, group: WorkerGroup[Any] | None, cause: Exception) -> None:
        for pending in self._pending:
            if group in (None, pending.group):
                pending.fault = pending.fault or cause

    def _blame(self, group: WorkerGroup[Any], name: str) -> WorkerSlot:
        self._run.listener.worker_failed(group.records[rank := group.names.index(name)])
        return group.slots[rank]

    def _of_role(self, role: Role) -> list[WorkerGroup[Any]]:
        return [self._groups[key] for key in sorted(self._groups) if key[0] == role]

    def _build(self, groups: list[WorkerGroup[Any]]) -> None:
        self._announce()
        builds = [[self._launcher.contents(group, rank) for rank in range(len(group.names))] for group in groups]
        self._results("start", [*map(self._submit, groups, builds)])
        if not self._plan.recipe.cluster.is_local:
            models: list[WorkerGroup[ModelWorker]] = [group for group in groups if group.role != "scorer"]
            for group, found in zip(models, self.call_each("start", models, lambda w, _: w.hardware()), strict=True):
                self._launcher.learn_hardware(group, found)
            self._announce()

    def _announce(self) -> None:
        records = [record for role in get_args(Role) for record in self._records(role)]
        self._run.listener.workers_started(records, self._launcher.hardware_summary)

    def _records(self, role: Role) -> list[WorkerRecord]:
        """An engine on the trainers' weights is listed with their processes."""
        groups = self.engines if role == "generator" else self._of_role(role)
        return [record.model_copy(update={"role": role}) for group in groups for record in group.records]


class _Raised(WorkerLost):
    """Its process is alive."""


def _points_at_its_node(fault: WorkerLost) -> bool:
    """A scorer dies of the user's code, and a slow or failed call is rarely the node's fault."""
    if fault.worker.startswith("scorer") or isinstance(fault, OutOfTime):
        return False
    return not isinstance(fault, _Raised) or bool(_DEVICE_FAULT.search(str(fault)))
