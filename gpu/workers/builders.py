"""Makes a `ModelWorker` in a new process. Only there is its module imported, which needs torch."""

from pathlib import Path
from typing import TYPE_CHECKING

from gpu.processes.garbage import importing
from grpo.planning.plan import Hardware, Plan

if TYPE_CHECKING:
    from gpu.workers.model_worker import ModelWorker


def model_worker(model: Path, plan: Plan, address: str, hardware: Hardware | None, name: str) -> "ModelWorker":
    with importing():
        from gpu.workers.model_worker import ModelWorker

    return ModelWorker(model, plan, address, hardware, name)
