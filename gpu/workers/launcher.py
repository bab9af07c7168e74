"""Starts worker processes in their reserved places, and says what each is to hold."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from checkpoints.run_folder import Role, WorkerRecord
from gpu.cluster.calls import Invocation, build
from gpu.cluster.client import Cluster
from gpu.cluster.context import RunContext
from gpu.cluster.messages import Spawn
from gpu.cluster.reservation import Reservation
from gpu.processes.variables import worker_environment
from gpu.scorers.limits import share_of
from gpu.scorers.worker import ScoringWorker
from gpu.workers.builders import model_worker
from gpu.workers.groups import WorkerGroup
from grpo.planning.plan import Hardware

_MOST_REWARD_PROCESSES = 16


class WorkerLauncher:
    def __init__(self, run: RunContext, reservation: Reservation) -> None:
        self._run, self._plan, self._reservation = run, run.plan, reservation
        self._hardware: dict[tuple[str | None, str | None], Hardware] = {}

    @property
    def hardware_summary(self) -> str | None:
        known = [self._plan.hardware] if self._plan.recipe.cluster.is_local else self._hardware.values()
        return "; ".join(sorted({one.summary for one in known})) or None

    def count(self, role: Role) -> int:
        """How many groups the role has."""
        slots = len(self._reservation.slots[role])
        return {"generator": self._plan.engines, "scorer": slots}.get(role, min(slots, 1))

    def launch(self, cluster: Cluster, wanted: Sequence[tuple[Role, int]]) -> list[WorkerGroup[Any]]:
        """Starts those groups, each given by its role and index. Their processes hold nothing yet."""
        spawns = [self._spawns(role, index) for role, index in wanted]
        started, groups = iter(cluster.spawn([*itertools.chain(*spawns)])), []
        for (role, index), own in zip(wanted, spawns, strict=True):
            ranks = self._ranks(role, index)
            records = [
                WorkerRecord(role=role, rank=rank, host=host, pid=pid, log=f"logs/{spawn.worker}.log")
                for rank, spawn, (host, pid) in zip(ranks, own, started, strict=False)
            ]
            slots = [self._reservation.slots[role][rank] for rank in ranks]
            groups.append(WorkerGroup[Any](role, index, [spawn.worker for spawn in own], slots, records))
        return groups

    def contents(self, group: WorkerGroup[Any], rank: int) -> Invocation:
        name, slot = group.names[rank], group.slots[rank]
        if group.role == "scorer":
            total, place = self._plan.recipe.cluster.scorers, (group.index, self.count("scorer"))
            processes = share_of(total, *place) if total else min(slot.cores, _MOST_REWARD_PROCESSES)
            return build(ScoringWorker, name, self._reservation.user_code.rewards, processes, *place)
        # A replacement would count as taken what the other role already holds of their GPU.
        known = self._hardware.get((slot.node, slot.gpu))
        plan = replace(self._plan, method_code=self._reservation.user_code.method)
        return build(model_worker, self._run.inputs.model.folder, plan, slot.address, known, name)

    def learn_hardware(self, group: WorkerGroup[Any], found: Sequence[Hardware]) -> None:
        self._hardware |= {(slot.node, slot.gpu): own for slot, own in zip(group.slots, found, strict=True)}

    def _ranks(self, role: Role, index: int) -> range:
        size = len(self._reservation.slots[role]) // self.count(role)
        return range(index * size, (index + 1) * size)

    def _spawns(self, role: Role, index: int) -> list[Spawn]:
        cluster, logs, ranks = self._plan.recipe.cluster, self._run.folder.logs, self._ranks(role, index)
        attempt = next(n for n in itertools.count(1) if not (logs / f"{role}-{ranks[0]}-attempt-{n}.log").exists())
        spawns, by_ipc, workdir = [], self._plan.refit == "CUDA IPC", self._run.inputs.workdir
        for rank in ranks:
            name, slot = f"{role}-{rank}-attempt-{attempt}", self._reservation.slots[role][rank]
            env = worker_environment(role, rank, slot.gpu, slot.cores, is_local=cluster.is_local, uses_cuda_ipc=by_ipc)
            spawns.append(Spawn(name, slot.node, logs / f"{name}.log", workdir, env | cluster.variables))
        return spawns
