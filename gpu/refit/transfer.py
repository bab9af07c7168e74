"""Moves the trainer's weights to a generator through one reused bucket, and proves that they arrived."""

from collections.abc import Iterable, Iterator

import torch

from checkpoints.tensor_files import checksum
from gpu.generators.protocol import Generator
from gpu.refit import shared_buffer
from gpu.refit.broadcast_group import BroadcastGroup
from gpu.refit.relay import Offer, Slot
from gpu.trainers.protocol import Trainer
from grpo.errors import RefitFailed, some_of

_ALIGNMENT = 256
_READ_BACK = 8
_LARGEST_READ_BACK = 2**26


class Sender:
    def __init__(self, trainer: Trainer, bucket_bytes: int, device: torch.device) -> None:
        sizes = [_aligned(tensor.nbytes) for tensor in trainer.described.values()]
        self._trainer, self._device, self._size = trainer, device, max(min(bucket_bytes, sum(sizes)), *sizes)
        self._buffer: torch.Tensor | None = None
        self._handle: bytes | None = None
        self._tensors: Iterator[tuple[str, torch.Tensor]] = iter(())
        self._next: tuple[str, torch.Tensor] | None = None

    def begin(self, version: int, sends: bool, link: BroadcastGroup | None) -> Offer:
        """A rank that does not send still helps to gather the tensors."""
        self.release()  # The generator is about to wake its weights, where the passes' activations were.
        self._link = link
        if link:
            self._buffer = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        elif sends:
            self._buffer, self._handle = shared_buffer.allocate(self._size, self._device)
        self._tensors = self._trainer.weights()
        self._next = next(self._tensors, None)
        return Offer(version, self._size, self._handle)

    def fill(self) -> list[Slot]:
        """Returns the slots that it has filled, and none when all is sent."""
        if self._link:
            self._link.finish_sending()
        slots: list[Slot] = []
        while self._next:
            (name, tensor), start = self._next, _aligned(slots[-1].end) if slots else 0
            if slots and start + tensor.nbytes > self._size:
                break
            dtype = str(tensor.dtype).removeprefix("torch.")
            slots.append(Slot(name, dtype, tuple(tensor.shape), start, start + tensor.nbytes))
            if self._buffer is not None:
                _view(self._buffer, slots[-1]).copy_(tensor)
            self._next = next(self._tensors, None)
        if self._buffer is not None and slots:
            shared_buffer.settle(self._buffer)
            if self._link:
                self._link.send(self._buffer[: slots[-1].end])
        return slots

    def finish(self, read_back: set[str]) -> dict[str, int]:
        """Returns checksums of the trainer's own tensors, and not of what it put in the bucket."""
        checksums = {name: checksum(tensor) for name, tensor in self._trainer.weights(read_back) if name in read_back}
        self.release()
        return checksums

    def release(self) -> None:
        """Gives the device back all that the trainer does not use. The receiver must have finished, or be dead."""
        handle, self._handle, self._buffer = self._handle, None, None
        self._tensors, self._next = iter(()), None
        if self._device.type == "cuda":
            if handle:
                shared_buffer.reclaim(handle)
            torch.cuda.empty_cache()


class Receiver:
    def __init__(self, generator: Generator, expected: Iterable[str]) -> None:
        """`expected` comes from the base model's files, so that a trainer that leaves a tensor out is caught."""
        self._generator, self._expected = generator, frozenset(expected)

    def begin(self, offer: Offer, link: BroadcastGroup | None) -> None:
        self._generator.begin_refit()
        self._link, self._missing = link, set(self._expected)
        if link:
            self._buffer = torch.empty(offer.bucket_bytes, dtype=torch.uint8, device=link.device)
        else:
            assert offer.buffer
            self._buffer = shared_buffer.attach(offer.buffer)

    def load(self, slots: list[Slot]) -> None:
        if self._link:
            self._link.receive(self._buffer[: slots[-1].end])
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
        return {name: checksum(tensor) for name, tensor in held[::-stride]}


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _view(buffer: torch.Tensor, slot: Slot) -> torch.Tensor:
    return buffer[slot.start : slot.end].view(getattr(torch, slot.dtype)).view(slot.shape)
