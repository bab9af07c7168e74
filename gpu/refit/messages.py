"""What trainers, engines and the flow tell each other in a refit. It needs no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from gpu.workers.rendezvous import Rendezvous


class TensorSpan(NamedTuple):
    """Where a tensor lies in the bucket."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True)
class Bucket:
    """A trainer's reused buffer, and how an engine gets at its content."""

    size: int
    handle: bytes | None = None
    """With which a colocated engine maps the buffer."""
    socket: str | None = None
    """On which the trainer tells that engine each time it has filled the buffer."""
    rendezvous: Rendezvous | None = None
    """Where the group for a broadcast meets."""


class RefitAborted(Exception):
    """The worker at the other end is gone, or the flow has given the refit up."""
