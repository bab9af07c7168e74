"""A separate process group, in which trainer rank 0 broadcasts to every engine: NCCL on GPUs, gloo on CPUs."""

import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from threading import Event, Thread
from typing import Any

import torch
import torch.distributed as dist

from gpu.refit.messages import RefitAborted, TensorSpan
from gpu.workers.ranks import TIMEOUT, store_of
from gpu.workers.rendezvous import GroupRank

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.0001, 0.05
_CLOSE_ONLY_THE_GROUP = "2"
# gloo cannot cancel a broadcast, and destroying its group would wait for it.
_abandoned: list[Any] = []


class BroadcastGroup:
    """A collective whose peer has died waits for hours. So each wait here also watches for an abort."""

    def __init__(self, place: GroupRank, device: str, aborted: Event) -> None:
        self.place, self._device, self._aborted = place, torch.device(device), aborted
        if device == "cuda":
            self._device = torch.device("cuda", torch.cuda.current_device())
        try:
            store = store_of(place)
            store.add("arrived", 1)
            self._wait_until(lambda: store.add("arrived", 0) == place.size)
            # Connecting cannot be interrupted, and a peer may still die. So it gets a thread that can be left behind.
            connected: Future[Any] = Future()
            Thread(target=self._connect, args=(store, connected), daemon=True).start()
            self._wait_until(connected.done)
            self._group = connected.result()
        except RuntimeError as error:
            raise RefitAborted(str(error)) from error

    def send(self, bucket: torch.Tensor, spans: list[TensorSpan]) -> None:
        """An empty `spans` ends the transfer."""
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
        """Does nothing: each engine has a bucket of its own, so the trainer need not wait."""

    def close(self) -> None:
        if self._device.type == "cuda":
            self._group.abort()

    def _connect(self, store: dist.Store, connected: Future[Any]) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                group = _nccl_group(store, self.place)
            else:
                group = dist.ProcessGroupGloo(store, self.place.rank, self.place.size, TIMEOUT)
            group.broadcast(torch.zeros(1, device=self._device), 0).wait()  # NCCL connects at its first use.
            connected.set_result(group)
        except Exception as error:
            connected.set_exception(error)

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


def _nccl_group(store: dist.Store, place: GroupRank) -> Any:
    """By default, torch ends the whole process when a peer fails. Each group reads that setting as it is made."""
    options, name = dist.ProcessGroupNCCL.Options(), "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    options._timeout, earlier = TIMEOUT, os.environ.get(name)
    os.environ[name] = _CLOSE_ONLY_THE_GROUP
    try:
        return dist.ProcessGroupNCCL(store, place.rank, place.size, options)
    finally:
        os.environ.pop(name) if earlier is None else os.environ.update({name: earlier})
