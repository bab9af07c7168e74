"""What the reservation and the workers' manager know of a run, and how they tell the flow what has happened."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from checkpoints.inputs import Inputs
from checkpoints.run_folder import RankPlacement, RunFolder, WorkerRecord
from grpo.planning.plan import Plan
from grpo.planning.run_clock import RunClock


class Listener(Protocol):
    def note(self, event: str, message: str, **details: Any) -> None: ...

    def note_fault(self, fault: Exception) -> None:
        """One that the stage under way has got past by itself."""

    def warn(self, message: str) -> None: ...

    def warn_once(self, message: str) -> None: ...

    def ranks_placed(self, ranks: list[RankPlacement], warnings: list[str]) -> None: ...

    def workers_started(self, workers: list[WorkerRecord], hardware: str | None) -> None: ...

    def worker_failed(self, worker: WorkerRecord) -> None: ...


@dataclass
class RunContext:
    inputs: Inputs
    plan: Plan
    folder: RunFolder
    clock: RunClock
    listener: Listener
    require_to_go_on: Callable[[], None] = lambda: None
    """Raises if the run has to stop at once. It is called throughout every wait."""
