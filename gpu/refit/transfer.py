"""Sends the trainer's weights straight to the engines through one reused bucket, and checksums a few of them."""

import socket
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from threading import Event

import torch

from checkpoints.tensor_files import checksum
from gpu.generators.protocol import Generator
from gpu.refit import shared_buffer
from gpu.refit.broadcast_group import BroadcastGroup
from gpu.refit.local_channel import LocalChannel, listen
from gpu.refit.messages import Bucket, RefitAborted, TensorSpan
from gpu.trainers.protocol import Trainer
from gpu.workers.rendezvous import GroupRank
from grpo.errors import RefitFailed, some_of

_ALIGNMENT = 256
_READ_BACK = 8
_LARGEST_READ_BACK = 2**26

Channel = LocalChannel | BroadcastGroup


class _End:
    def __init__(self, device: torch.device) -> None:
        self._device, self.aborted = device, Event()
        self._group: BroadcastGroup | None = None

    @contextmanager
    def _broadcast_group(self, place: GroupRank) -> Iterator[BroadcastGroup]:
        """The group is reused across refits, until the flow passes another `place`."""
        if self._group and self._group.place != place:
            self._leave_group()
        self._group = self._group or BroadcastGroup(place, self._device.type, self.aborted)
        try:
            yield self._group
        except BaseException:
            self._leave_group()
            raise

    def _leave_group(self) -> None:
        group, self._group = self._group, None
        if group:
            group.close()


class Sender(_End):
    def __init__(self, trainer: Trainer, bucket_bytes: int, device: torch.device) -> None:
        super().__init__(device)
        sizes = [_aligned(tensor.nbytes) for tensor in trainer.described.values()]
        self._trainer, self._size = trainer, max(min(bucket_bytes, sum(sizes)), *sizes)
        self._buffer: torch.Tensor | None = None
        self._handle: bytes | None = None
        self._listener: socket.socket | None = None

    def prepare(self, *, sends: bool, is_colocated: bool) -> Bucket | None:
        self.release()  # Free the cached activation memory: the engine is about to wake its weights.
        self.aborted.clear()
        if not sends:
            return None
        if not is_colocated:
            self._buffer = torch.empty(self._size, dtype=torch.uint8, device=self._device)
            return Bucket(self._size)
        self._buffer, self._handle = shared_buffer.allocate(self._size, self._device)
        self._listener, name = listen()
        return Bucket(self._size, self._handle, name)

    def transfer(self, place: GroupRank | None, read_back: Collection[str]) -> dict[str, int] | None:
        """Returns checksums of `read_back`, taken from the model and not from the bucket. None after an abort."""
        tensors, has_sent = self._trainer.weights(), False
        with suppress(RefitAborted):
            with self._channel(place) as channel:
                if channel:
                    self._send(tensors, channel)
            has_sent = True
        # Gathering a tensor is a collective, so a rank that sends nothing must still iterate over all of them.
        for _ in tensors:
            pass
        checksums = {name: checksum(tensor) for name, tensor in self._trainer.weights(read_back) if name in read_back}
        if not has_sent:  # Its engine may still be reading the bucket.
            return None
        self.release()
        return checksums

    def release(self) -> None:
        """Frees the bucket and torch's cached memory. The receiver must have finished, or be dead."""
        handle, self._handle, self._buffer = self._handle, None, None
        listener, self._listener = self._listener, None
        if listener:
            listener.close()
        if self._device.type == "cuda":
            if handle:
                shared_buffer.reclaim(handle)
            torch.cuda.empty_cache()

    @contextmanager
    def _channel(self, place: GroupRank | None) -> Iterator[Channel | None]:
        if self._listener:
            with closing(LocalChannel.accept(self._listener, self.aborted)) as channel:
                yield channel
        else:
            with self._broadcast_group(place) if place else nullcontext() as group:
                yield group

    def _send(self, tensors: Iterator[tuple[str, torch.Tensor]], channel: Channel) -> None:
        assert self._buffer is not None
        spans: list[TensorSpan] = []
        for name, tensor in tensors:
            start = _aligned(spans[-1].end) if spans else 0
            if start + tensor.nbytes > self._size:
                channel.send(self._buffer, spans)
                spans, start = [], 0
            dtype = str(tensor.dtype).removeprefix("torch.")
            spans.append(TensorSpan(name, dtype, tuple(tensor.shape), start, start + tensor.nbytes))
            _view(self._buffer, spans[-1]).copy_(tensor)
        channel.send(self._buffer, spans)
        channel.send(self._buffer, [])


class Receiver(_End):
    def __init__(self, generator: Generator, expected: Iterable[str], device: torch.device) -> None:
        """`expected` comes from the base model's files, so that a trainer that leaves a tensor out is caught."""
        super().__init__(device)
        self._generator, self._expected = generator, frozenset(expected)

    def prepare(self) -> list[str]:
        """Returns the names of a few tensors from across the model, which `transfer` reads back."""
        self.aborted.clear()
        self._generator.begin_refit()
        # Only matrices: a small update may not change a bfloat16 norm or bias, which would then prove nothing.
        names = [
            name
            for name, tensor in self._generator.readable().items()
            if name in self._expected and tensor.ndim > 1 and tensor.numel() <= _LARGEST_READ_BACK
        ]
        self._read_back = names[:: -max(len(names) // _READ_BACK, 1)]
        return self._read_back

    def transfer(self, bucket: Bucket, place: GroupRank | None) -> list[int] | None:
        """Returns the checksums of the tensors that `prepare` chose, or None after an abort."""
        try:
            with self._channel(bucket, place) as channel:
                missing = self._expected - self._receive(bucket, channel)
                channel.acknowledge()  # Only now has this process let go of the bucket.
        except RefitAborted:
            return None
        if missing:
            raise RefitFailed(f"These tensors never reached the generator: {some_of(missing)}.")
        self._generator.finish_refit()
        held = self._generator.readable()
        return [checksum(held[name]) for name in self._read_back]

    @contextmanager
    def _channel(self, bucket: Bucket, place: GroupRank | None) -> Iterator[Channel]:
        if bucket.socket:
            with closing(LocalChannel.connect(bucket.socket, self.aborted)) as channel:
                yield channel
        else:
            assert place
            with self._broadcast_group(place) as group:
                yield group

    def _receive(self, bucket: Bucket, channel: Channel) -> set[str]:
        if bucket.handle:
            buffer = shared_buffer.attach(bucket.handle)
        else:
            buffer = torch.empty(bucket.size, dtype=torch.uint8, device=self._device)
        received: set[str] = set()
        while spans := channel.receive(buffer):
            self._generator.load([(span.name, _view(buffer, span)) for span in spans])
            shared_buffer.settle(buffer)
            received |= {span.name for span in spans}
            channel.acknowledge()
        return received


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _view(buffer: torch.Tensor, span: TensorSpan) -> torch.Tensor:
    return buffer[span.start : span.end].view(getattr(torch, span.dtype)).view(span.shape)
