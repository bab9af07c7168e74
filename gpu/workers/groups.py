"""Workers that are started and replaced together, and a call to them that is under way."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from checkpoints.run_folder import Role, WorkerRecord
from gpu.cluster.client import Ticket
from gpu.cluster.reservation import WorkerSlot

Worker = TypeVar("Worker")
Result = TypeVar("Result")


@dataclass(eq=False)
class WorkerGroup(Generic[Worker]):
    """All trainers, the ranks of one engine, or one scorer. `Worker` is the class that each of its processes holds."""

    role: Role
    index: int
    """Among the groups of its role."""
    names: list[str]
    slots: list[WorkerSlot]
    records: list[WorkerRecord]
    version: int | None = None
    """Of the weights that it holds. None before it has loaded any, while it sleeps, and during a refit."""
    has_engine: bool = False
    is_refitting: bool = False


@dataclass(eq=False)
class Pending(Generic[Result]):
    group: WorkerGroup[Any]
    method: str
    then: Callable[["Pending[Result]"], None] | None = None
    """Called when it is over, from within whichever wait is under way."""
    ticket: Ticket | None = None
    is_over: bool = False
    results: list[Result] = field(default_factory=list)
    """By rank."""
    fault: Exception | None = None
