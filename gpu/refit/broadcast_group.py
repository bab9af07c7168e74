"""A broadcast from the first trainer to every engine: NCCL on GPUs, gloo on CPUs. It is no one's default group."""

import json
from collections.abc import Callable
from threading import Event
from typing import Any

import torch
import torch.distributed as dist

from gpu.refit.messages import RefitAborted, TensorSpan
from gpu.workers.ranks import TIMEOUT, store_of
from gpu.workers.rendezvous import GroupRank

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0001, 0.05
# gloo cannot cancel a broadcast, and destroying its group would wait for it.
_abandoned: list[Any] = []


class BroadcastGroup:
    """A collective whose peer has died waits for hours. So each wait here also watches for an abort."""

    def __init__(self, place: GroupRank, device: str, aborted: Event) -> None:
        self.place, self._device, self._aborted, store = place, torch.device(device), aborted, store_of(place)
        store.add("arrived", 1)
        self._wait_until(lambda: store.add("arrived", 0) == place.size)
        self._group: Any
        if device == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, place.rank, place.size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, place.rank, place.size, TIMEOUT)
        self._broadcast(torch.zeros(1, device=device))  # NCCL connects at its first use, which needs all to be there.

    def send(self, bucket: torch.Tensor, spans: list[TensorSpan]) -> None:
        """No spans mean the end."""
        listing = torch.frombuffer(bytearray(json.dumps(spans).encode()), dtype=torch.uint8).to(self._device)
        self._broadcast(torch.tensor([len(listing)], device=self._device))
        self._broadcast(listing)
        if spans:
            self._broadcast(bucket[: spans[-1].end])

    def receive(self, bucket: torch.Tensor) -> list[TensorSpan]:
        self._broadcast(length := torch.zeros(1, dtype=torch.long, device=self._device))
        self._broadcast(listing := torch.empty(int(length), dtype=torch.uint8, device=self._device))
        if spans := [TensorSpan(*span) for span in json.loads(listing.cpu().numpy().tobytes())]:
            self._broadcast(bucket[: spans[-1].end])
        return spans

    def acknowledge(self) -> None:
        """The trainer need not wait for that, as each engine has a bucket of its own."""

    def close(self) -> None:
        if self._device.type == "cuda":
            self._group.abort()

    def _broadcast(self, data: torch.Tensor) -> None:
        try:
            work = self._group.broadcast(data, 0)
            self._wait_until(work.is_completed)
            work.wait()
        except (RuntimeError, RefitAborted) as error:
            _abandoned.append(self._group)
            raise RefitAborted(str(error)) from error

    def _wait_until(self, is_done: Callable[[], bool]) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while not is_done():
            if self._aborted.wait(pause):
                raise RefitAborted
            pause = min(pause * 1.1, _LONGEST_PAUSE_SECONDS)
