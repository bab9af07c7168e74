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
    """The trainer's reusable transfer buffer, and how an engine reaches it."""

    size: int
    handle: bytes | None = None
    """The handle with which a colocated engine maps the buffer."""
    socket: str | None = None
    """The socket on which the trainer tells a colocated engine that the buffer is filled."""
    rendezvous: Rendezvous | None = None
    """Where the ranks of a broadcast rendezvous."""


class RefitAborted(Exception):
    """The worker at the other end is gone, or the flow has given the refit up."""
