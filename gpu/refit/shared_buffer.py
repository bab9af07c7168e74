"""A block of bytes that two processes on one host both map: by CUDA IPC on a GPU, as shared memory on a CPU."""

import ctypes
import inspect
import os
import pickle
import weakref

import torch
from torch.multiprocessing.reductions import reduce_tensor

_CLOSE_ON_EXEC = 1


def allocate(size: int, device: torch.device) -> tuple[torch.Tensor, bytes]:
    """The buffer, and the handle that `attach` takes."""
    if device.type == "cuda":
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        return buffer, pickle.dumps(reduce_tensor(buffer))
    descriptor = ctypes.CDLL(None).memfd_create(b"grpoflow-bucket", _CLOSE_ON_EXEC)  # conda's Python lacks it in `os`.
    os.ftruncate(descriptor, size)
    file = f"/proc/{os.getpid()}/fd/{descriptor}"
    buffer = _mapped(file, size)
    weakref.finalize(buffer, os.close, descriptor)
    return buffer, pickle.dumps((_mapped, (file, size)))


def attach(handle: bytes) -> torch.Tensor:
    rebuild, arguments = pickle.loads(handle)
    buffer: torch.Tensor = rebuild(*arguments)
    return buffer


def reclaim(handle: bytes) -> None:
    """Frees a buffer on a GPU that its owner has dropped, even if the other process died with it attached.

    torch keeps such a buffer until its count of users is zero. If it already was, the buffer is gone, and nothing
    reads the count again.
    """
    rebuild, arguments = pickle.loads(handle)
    named = inspect.signature(rebuild).bind(*arguments).arguments
    torch.UntypedStorage._release_ipc_counter_cuda(named["ref_counter_handle"], named["ref_counter_offset"])
    torch.cuda.ipc_collect()


def settle(buffer: torch.Tensor) -> None:
    """Waits for this process's GPU copies, since the other process cannot synchronise with them."""
    if buffer.is_cuda:
        torch.cuda.synchronize()


def _mapped(file: str, size: int) -> torch.Tensor:
    return torch.from_file(file, shared=True, size=size, dtype=torch.uint8)
