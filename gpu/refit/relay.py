"""The order of a refit. The flow's process relays these messages, and never touches the weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from grpo.errors import RefitFailed, some_of
from grpo.planning.placement import Request

# Calls a method of `ModelWorker` on the first ranks of a team, each with its own arguments.
CallRanks = Callable[[str, Sequence[tuple[Any, ...]]], list[Any]]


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
    bucket_bytes: int
    buffer: bytes | None
    """Lets another process on the host map the bucket. None if it is broadcast."""


def relay_refit(trainer: CallRanks, generator: CallRanks, version: int, request: Request) -> None:
    """All trainers gather each tensor. Each hands it to the generator beside it, or the first to all."""
    trainers, generators = request.trainer.slots, request.generator.slots
    senders = generators if request.colocated else 1
    offers: list[Offer] = trainer("begin_sending", [(version, rank < senders) for rank in range(trainers)])
    generator("begin_receiving", [(offers[rank % senders],) for rank in range(generators)])
    while slots := trainer("fill_bucket", [()] * trainers)[0]:
        generator("load_bucket", [(slots,)] * generators)
    read_back: list[dict[str, int]] = generator("finish_receiving", [()] * generators)
    ours = trainer("finish_sending", [(set(read_back[0]),)] * trainers)[0]
    if not ours:
        raise RefitFailed("None of the generator's tensors can be read back, so the refit cannot be verified.")
    for first in range(0, generators, request.generator.group):
        engine = read_back[first : first + request.generator.group]
        if stale := [name for name, checksum in ours.items() if not _adds_up([r.get(name) for r in engine], checksum)]:
            raise RefitFailed(f"After the refit, the generator's {some_of(stale)} differ from the trainer's.")
    # Only now has the trainer freed the bucket and what it gathered, which leaves room for the generator's cache.
    generator("wake", [()] * generators)


def _adds_up(pieces: list[int | None], checksum: int) -> bool:
    """The ranks of an engine each hold the whole tensor, or each a part of it."""
    return None not in pieces and (set(pieces) == {checksum} or sum(filter(None, pieces)) == checksum)
