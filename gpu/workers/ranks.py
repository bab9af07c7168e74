"""A worker's group in torch.distributed, and the few things that its ranks agree on."""

import os
import random
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from gpu.workers.rendezvous import GroupRank, Rendezvous

Value = TypeVar("Value")

# The flow watches every call, and knows better than a fixed limit when one has hung.
TIMEOUT = timedelta(hours=24)
_hosted: list[dist.Store] = []


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def each(self, value: Value) -> list[Value]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def of_first(self, value: Value) -> Value:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0)
        return values[0]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values


def join(place: GroupRank, device: str) -> Ranks:
    """Makes the group this process's default one."""
    if place.size > 1:
        store = store_of(place)
        dist.init_process_group(
            backend_for(device), store=store, rank=place.rank, world_size=place.size, timeout=TIMEOUT
        )
    return Ranks(place.rank, place.size)


def backend_for(device: str) -> str:
    return "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"


def host_rendezvous(folder: Path | None, address: str, ports: list[int] | None) -> Rendezvous:
    """The port is bound before it is told to anyone, so that nothing else can take it."""
    if folder:
        return folder / f"rendezvous-{uuid.uuid4().hex}"
    for port in random.sample(range(ports[0], ports[1] + 1), ports[1] + 1 - ports[0]) if ports else [0]:
        with suppress(OSError):
            listener = socket.create_server((address, port))
            break
    else:
        raise OSError(f"No port is free at {address} among {ports or 'all'}.")
    port = listener.getsockname()[1]
    _hosted.append(
        dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    )
    return address, port


def store_of(place: GroupRank) -> dist.Store:
    assert place.rendezvous
    store = (
        dist.FileStore(str(place.rendezvous), -1)
        if isinstance(place.rendezvous, Path)
        else dist.TCPStore(*place.rendezvous)
    )
    store.set_timeout(TIMEOUT)
    return dist.PrefixStore(place.group, store)


def use_address(address: str) -> None:
    """gloo and vLLM would go by the host's name, which often stands for loopback or for a slow network."""
    os.environ.setdefault("VLLM_HOST_IP", address)
    for interface, addresses in psutil.net_if_addrs().items():
        if address in (own.address for own in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
