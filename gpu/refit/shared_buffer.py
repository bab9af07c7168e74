"""A block of bytes that two processes on one host both map: by CUDA IPC on a GPU, through a file on a CPU."""

import os
import pickle
from pathlib import Path

import torch
from torch.multiprocessing.reductions import reduce_tensor


def allocate(size: int, device: torch.device, scratch: Path) -> tuple[torch.Tensor, bytes]:
    """The buffer, and the handle that `attach` takes."""
    if device.type == "cuda":
        buffer = torch.empty(size, dtype=torch.uint8, device=device)
        return buffer, pickle.dumps(reduce_tensor(buffer))
    file = scratch / "bucket"
    with file.open("ab") as stream:
        # Without its blocks reserved, a full disk would end the process with a bus error.
        os.posix_fallocate(stream.fileno(), 0, size)
    return _mapped(str(file), size), pickle.dumps((_mapped, (str(file), size)))


def attach(handle: bytes) -> torch.Tensor:
    rebuild, arguments = pickle.loads(handle)
    buffer: torch.Tensor = rebuild(*arguments)
    return buffer


def settle(buffer: torch.Tensor) -> None:
    """Waits for this process's copies, which the other one cannot see or wait for."""
    if buffer.is_cuda:
        torch.cuda.synchronize()


def _mapped(file: str, size: int) -> torch.Tensor:
    return torch.from_file(file, shared=True, size=size, dtype=torch.uint8)
