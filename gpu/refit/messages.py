"""What passes between trainer and generator in a refit, apart from the weights. The flow's process relays it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True)
class Offer:
    version: int
    buffer: bytes
    """Lets another process on the host map the bucket."""
    buckets: list[list[Slot]]
