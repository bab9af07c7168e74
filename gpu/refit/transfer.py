"""Moves the trainer's weights to a generator through one reused bucket, and proves that they arrived."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from gpu.generators.protocol import Generator
from gpu.refit import shared_buffer
from gpu.refit.relay import Offer, Slot
from gpu.trainers.protocol import Trainer
from grpo.errors import RefitFailed, some_of

_ALIGNMENT = 256
_READ_BACK = 8
_LARGEST_READ_BACK = 2**26


class Sender:
    def __init__(self, trainer: Trainer, bucket_bytes: int, scratch: Path) -> None:
        self._trainer, self._scratch = trainer, scratch
        self._buckets = list(_buckets(trainer.weights(), bucket_bytes))
        self._device = next(trainer.weights())[1].device

    def begin(self, version: int) -> Offer:
        size = max(bucket[-1].end for bucket in self._buckets)
        self._buffer, handle = shared_buffer.allocate(size, self._device, self._scratch)
        self._tensors = self._trainer.weights()
        return Offer(version, handle, len(self._buckets))

    def fill(self, index: int) -> list[Slot]:
        """Returns the slots that it has filled."""
        filled = []
        for slot, (name, tensor) in zip(self._buckets[index], self._tensors, strict=False):
            if name != slot.name:
                raise RefitFailed(f"The trainer gave {name} where {slot.name} was due.")
            _view(self._buffer, slot).copy_(tensor)
            filled.append(slot)
        shared_buffer.settle(self._buffer)
        return filled

    def finish(self, read_back: set[str]) -> dict[str, int]:
        """Returns checksums of the trainer's own tensors, and not of what it put in the bucket."""
        del self._buffer, self._tensors
        if self._device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
        return {name: _checksum(tensor) for name, tensor in self._trainer.weights() if name in read_back}


class Receiver:
    def __init__(self, generator: Generator, expected: Iterable[str]) -> None:
        """`expected` comes from the base model's files, so that a trainer that leaves a tensor out is caught."""
        self._generator, self._expected = generator, frozenset(expected)

    def begin(self, offer: Offer) -> None:
        self._generator.begin_refit()
        self._buffer, self._missing = shared_buffer.attach(offer.buffer), set(self._expected)

    def load(self, slots: list[Slot]) -> None:
        self._generator.load([(slot.name, _view(self._buffer, slot)) for slot in slots])
        shared_buffer.settle(self._buffer)
        self._missing -= {slot.name for slot in slots}

    def finish(self) -> dict[str, int]:
        """Returns checksums of a few tensors from across the model."""
        del self._buffer
        if self._missing:
            raise RefitFailed(f"These tensors never reached the generator: {some_of(self._missing)}.")
        self._generator.finish_refit()
        # Matrices, because a small step leaves the few values of a bfloat16 norm or bias as they were.
        held = [
            (name, tensor)
            for name, tensor in self._generator.readable().items()
            if name in self._expected and tensor.ndim > 1 and tensor.numel() <= _LARGEST_READ_BACK
        ]
        stride = max(len(held) // _READ_BACK, 1)
        return {name: _checksum(tensor) for name, tensor in held[::-stride]}


def _buckets(tensors: Iterator[tuple[str, torch.Tensor]], limit: int) -> Iterator[list[Slot]]:
    bucket: list[Slot] = []
    for name, tensor in tensors:
        start = -(-bucket[-1].end // _ALIGNMENT) * _ALIGNMENT if bucket else 0
        if bucket and start + tensor.nbytes > limit:
            yield bucket
            bucket, start = [], 0
        dtype = str(tensor.dtype).removeprefix("torch.")
        bucket.append(Slot(name, dtype, tuple(tensor.shape), start, start + tensor.nbytes))
    yield bucket


def _view(buffer: torch.Tensor, slot: Slot) -> torch.Tensor:
    return buffer[slot.start : slot.end].view(getattr(torch, slot.dtype)).view(slot.shape)


def _checksum(tensor: torch.Tensor) -> int:
    """The exact sum of the values' bits. An engine may transpose a tensor, widen it or pad it with zeros."""
    pieces = tensor.flatten().split(2**22)
    return int(sum(piece.float().view(torch.int32).sum(dtype=torch.int64) for piece in pieces))
