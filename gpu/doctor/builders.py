"""Builds the doctor's workers. The imports are lazy, so that only the worker processes load torch."""

from typing import TYPE_CHECKING

from gpu.doctor.child_process import ChildProcesses
from grpo.planning.plan import Plan

if TYPE_CHECKING:
    from gpu.doctor.collectives_worker import CollectivesWorker
    from gpu.doctor.trainer_worker import TrainerWorker


def node_worker(plan: Plan, address: str) -> ChildProcesses:
    return ChildProcesses()


def collectives_worker(plan: Plan, address: str) -> "CollectivesWorker":
    from gpu.doctor.collectives_worker import CollectivesWorker

    return CollectivesWorker(plan, address)


def trainer_worker(plan: Plan, address: str) -> "TrainerWorker":
    from gpu.doctor.trainer_worker import TrainerWorker

    return TrainerWorker(plan, address)
