"""A broadcast from the first trainer to every generator: NCCL on GPUs, gloo on CPUs. It is no one's default group."""

from typing import Any

import torch
import torch.distributed as dist

from gpu.workers.ranks import TIMEOUT, store_of
from gpu.workers.rendezvous import GroupRank


class BroadcastGroup:
    def __init__(self, place: GroupRank, device: str) -> None:
        self.device, store = torch.device(device), store_of(place)
        self._group: Any
        if device == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = TIMEOUT
            self._group = dist.ProcessGroupNCCL(store, place.rank, place.size, options)
        else:
            self._group = dist.ProcessGroupGloo(store, place.rank, place.size, TIMEOUT)
        self._sending: Any = None
        self.receive(torch.zeros(1, device=device))  # NCCL connects at its first use, and all must be there for that.

    def send(self, data: torch.Tensor) -> None:
        """Returns at once, so that a generator that has died cannot hold the trainer."""
        self._sending = self._group.broadcast(data, 0)

    def finish_sending(self) -> None:
        sending, self._sending = self._sending, None
        if sending:
            sending.wait()

    def receive(self, data: torch.Tensor) -> None:
        self._group.broadcast(data, 0).wait()

    def close(self) -> None:
        if self.device.type == "cuda":
            self._group.abort()
