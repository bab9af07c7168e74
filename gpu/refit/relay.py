"""The order of a refit. The flow's process relays these messages, and never touches the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from grpo.errors import RefitFailed, some_of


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
    buckets: int


def relay_refit(trainer: Callable[..., Any], generator: Callable[..., Any], version: int) -> None:
    """`trainer` and `generator` call a method of a `ModelWorker` by its name."""
    offer: Offer = trainer("begin_sending", version)
    generator("begin_receiving", offer)
    for bucket in range(offer.buckets):
        generator("load_bucket", trainer("fill_bucket", bucket))
    theirs = generator("finish_receiving")
    ours = trainer("finish_sending", set(theirs))
    if not ours:
        raise RefitFailed("None of the generator's tensors can be read back, so the refit cannot be verified.")
    if stale := [name for name in ours if ours[name] != theirs[name]]:
        raise RefitFailed(f"After the refit, the generator's {some_of(stale)} differ from the trainer's.")
