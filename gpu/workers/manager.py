"""The run's worker processes: starts missing ones, calls them under time limits, and drops those that fail."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from checkpoints.run import Run
from checkpoints.run_folder import Role, WorkerRecord
from gpu.cluster.actor import BUILD, WorkerRaised
from gpu.cluster.client import ClusterLost, OutOfTime, Ticket, WorkerLost
from gpu.cluster.messages import Spawn
from gpu.cluster.reservation import Reservation, WorkerSlot
from gpu.processes.variables import worker_environment
from gpu.workers.time_limits import Limit, TimeLimits
from grpo.errors import PermanentError, RetriesSpent, Unavailable
from grpo.planning.plan import Hardware

Calls = Mapping[str, tuple[str, tuple[Any, ...]]]

_DEVICE_FAULT = re.compile(
    r"uncorrectable (ECC|NVLink)|unspecified launch failure|CUDA-capable device|CUDA unknown error"
)


@dataclass(eq=False)
class WorkerGroup:
    """The processes of one role. They work in step, so they are started and replaced together."""

    role: Role
    names: list[str]
    sites: list[WorkerSlot]
    records: list[WorkerRecord]
    """By rank, and then once more if the trainer is also the generator."""
    version: int | None = None
    """Of the weights that it holds."""
    is_generating: bool = False
    """Whether its generator has started."""

    def calls(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Calls:
        """For as many ranks as there are `arguments`."""
        return {name: (method, given) for name, given in zip(self.names, arguments, strict=False)}

    def all(self, method: str, *arguments: Any) -> Calls:
        return self.calls(method, [arguments] * len(self.names))


@dataclass(frozen=True)
class Underway:
    ticket: Ticket
    limit: Limit
    kind: tuple[str, str]


class WorkerManager:
    def __init__(self, run: Run) -> None:
        self._run, self.reservation = run, Reservation(run)
        self._generator_role: Role = "trainer" if run.plan.shares_weights else "generator"
        self.teams: dict[Role, WorkerGroup] = {}
        self._hardware: dict[tuple[str | None, str | None], Hardware] = {}
        self._limits = TimeLimits(run.recipe.recovery.timeouts)

    @property
    def trainer(self) -> WorkerGroup:
        return self.teams["trainer"]

    @property
    def generator(self) -> WorkerGroup:
        return self.teams[self._generator_role]

    def has(self, team: WorkerGroup) -> bool:
        return self.teams.get(team.role) is team

    def fill(self) -> None:
        """Gives every role its processes. On a GPU the models load later, one after the other."""
        roles: tuple[Role, ...] = ("trainer", self._generator_role, "scorer")
        vacant = [role for role in dict.fromkeys(roles) if role not in self.teams]
        if not vacant:
            return
        with self._faults_of([]):
            cluster = self.reservation.open()
            spawns = {role: self._spawns(role) for role in vacant}
            places = iter(cluster.spawn([spawn for role in vacant for spawn in spawns[role]]))
        builds: dict[str, tuple[str, tuple[Any, ...]]] = {}
        for role in vacant:
            names, sites = [spawn.worker for spawn in spawns[role]], self.reservation.sites[role]
            records = [
                WorkerRecord(role=role, rank=rank, host=host, pid=pid, log=f"logs/{name}.log")
                for rank, (name, (host, pid)) in enumerate(zip(names, places, strict=False))
            ]
            if role == self._generator_role == "trainer":
                records += [record.model_copy(update={"role": "generator"}) for record in records]
            self.teams[role] = team = WorkerGroup(role, names, sites, records)
            builds |= team.calls(BUILD, [self._contents(role, site) for site in sites])
        self._run.update(workers=[record for team in self.teams.values() for record in team.records])
        self.call("start", builds)
        for team in (self.teams[role] for role in vacant if role != "scorer"):
            if not self._run.recipe.cluster.is_local:
                found = self.call("start", team.all("hardware"))
                self._hardware |= {(site.node, site.gpu): own for site, own in zip(team.sites, found, strict=True)}
        kinds = {hardware.summary for hardware in self._hardware.values() or [self._run.plan.hardware]}
        self._run.update(hardware="; ".join(sorted(kinds)))

    def call(self, limit: Limit, calls: Calls) -> list[Any]:
        return self.collect(self.submit(limit, calls))

    def submit(self, limit: Limit, calls: Calls) -> Underway:
        assert self.reservation.cluster
        with self._faults_of(list(calls)):
            ticket = self.reservation.cluster.submit(calls)
        return Underway(ticket, limit, (next(iter(calls.values()))[0], self._run.stage))

    def collect(self, underway: Underway) -> list[Any]:
        assert self.reservation.cluster
        ticket, limit, kind = underway.ticket, underway.limit, underway.kind
        try:
            with self._faults_of(ticket.workers):
                seconds = min(self._limits.seconds(limit, kind), self._run.clock.seconds_left())
                results = self.reservation.cluster.collect(ticket, seconds)
                raised = [(name, result) for name, result in results.items() if isinstance(result, Exception)]
                # One of our own faults tells more than what it made the other ranks raise.
                for name, error in sorted(raised, key=lambda pair: isinstance(pair[1], WorkerRaised)):
                    self._blame(name)
                    raise _Raised(name, f"raised {error}") if isinstance(error, WorkerRaised) else error
        except OutOfTime as fault:
            self._run.clock.require_time()
            if self._limits.overran_again(kind):
                advice = f"So did the one before. If it is only slow, raise `recovery.timeouts.{limit}`."
                raise RetriesSpent(f"{fault} {advice}") from None
            raise
        self._limits.finished(kind, ticket.seconds)
        return [results[name] for name in ticket.workers]

    def drop(self, team: WorkerGroup) -> None:
        if self.has(team) and (cluster := self.reservation.cluster):
            del self.teams[team.role]
            try:
                cluster.stop({name: record.pid for name, record in zip(team.names, team.records, strict=False)})
            except ClusterLost as fault:
                self.reservation.after_fault(fault, fault.node)
                self.teams.clear()

    def release(self) -> None:
        try:
            if self._run.recipe.cluster.kind == "ray":  # Its nodes live on, and must not keep a frozen worker.
                for team in list(self.teams.values()):
                    with suppress(Exception):
                        self.drop(team)
        finally:
            self.teams.clear()
            self.reservation.release()

    @contextmanager
    def _faults_of(self, workers: list[str]) -> Iterator[None]:
        try:
            yield
        except Exception as fault:
            node = fault.node if isinstance(fault, ClusterLost) else None
            if isinstance(fault, WorkerLost):
                site = self._blame(fault.worker)
                node = site.node if _points_at_its_node(fault) else None
                if self._run.recipe.cluster.kind == "ray":  # While there still is a connection to kill it through.
                    self.drop(self._team_of(fault.worker))
            is_of_the_cluster = isinstance(fault, ClusterLost | WorkerLost | Unavailable)
            cause = self.reservation.after_fault(fault, node) if is_of_the_cluster else fault
            if self.reservation.cluster is None:
                self.teams.clear()
            # Each may have stopped halfway through its work. Only a reward's own failure leaves its process sound.
            for team in [team for team in self.teams.values() if set(team.names) & set(workers)]:
                if not (team.role == "scorer" and isinstance(fault, PermanentError)):
                    self.drop(team)
            if cause is fault:
                raise
            raise cause from fault

    def _team_of(self, name: str) -> WorkerGroup:
        return next(team for team in self.teams.values() if name in team.names)

    def _blame(self, name: str) -> WorkerSlot:
        team = self._team_of(name)
        rank = team.names.index(name)
        self._run.first_failed_worker = self._run.first_failed_worker or team.records[rank]
        return team.sites[rank]

    def _spawns(self, role: Role) -> list[Spawn]:
        run, logs = self._run, self._run.folder.logs
        cluster, by_ipc = run.recipe.cluster, run.plan.refit == "CUDA IPC"
        attempt = next(n for n in itertools.count(1) if not (logs / f"{role}-0-attempt-{n}.log").exists())
        spawns = []
        for rank, site in enumerate(self.reservation.sites[role]):
            name = f"{role}-{rank}-attempt-{attempt}"
            env = worker_environment(role, rank, site.gpu, site.cores, is_local=cluster.is_local, uses_cuda_ipc=by_ipc)
            spawns.append(Spawn(name, site.node, logs / f"{name}.log", run.inputs.workdir, env | cluster.variables))
        return spawns

    def _contents(self, role: Role, site: WorkerSlot) -> tuple[Any, ...]:
        """The class that a process holds, and its arguments."""
        run = self._run
        if role == "scorer":
            return (
                "gpu.scorers.scorer:Scorer",
                self.reservation.rewards,
                run.recipe.cluster.scorers or min(site.cores, 16),
            )
        # A replacement would count as taken what the other role already holds of their GPU.
        known = self._hardware.get((site.node, site.gpu))
        return "gpu.workers.model_worker:ModelWorker", run.inputs.model.folder, run.plan, site.address, known


class _Raised(WorkerLost):
    """Its process is alive."""


def _points_at_its_node(fault: WorkerLost) -> bool:
    """A scorer dies of the user's code, and a slow or failed call is rarely the node's fault."""
    if fault.worker.startswith("scorer") or isinstance(fault, OutOfTime):
        return False
    return not isinstance(fault, _Raised) or bool(_DEVICE_FAULT.search(str(fault)))
