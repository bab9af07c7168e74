"""Collects warnings and faults in memory, where a real run would write them to its run folder."""

from typing import Any

from checkpoints.run_folder import RankPlacement, WorkerRecord


class DoctorListener:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.faults: list[Exception] = []
        self.first_failed_worker: WorkerRecord | None = None

    def note(self, event: str, message: str, **details: Any) -> None:
        pass

    def note_fault(self, fault: Exception) -> None:
        self.faults.append(fault)

    def warn_once(self, message: str) -> None:
        self.warn(message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def ranks_placed(self, ranks: list[RankPlacement], warnings: list[str]) -> None:
        self.warnings += [warning for warning in warnings if warning not in self.warnings]

    def workers_started(self, workers: list[WorkerRecord], hardware: str | None) -> None:
        pass

    def worker_failed(self, worker: WorkerRecord) -> None:
        self.first_failed_worker = self.first_failed_worker or worker
