"""The checks of a node that need no torch. Each runs in a child process on that node."""

import os
import shutil
import tempfile
import time
from pathlib import Path

from gpu.machine.compiler import compiler_name, require_compiler
from gpu.machine.fault import MachineFault
from grpo.units import size

SHARED_MEMORY = Path("/dev/shm")
_WRITTEN_BYTES = 2**25
_LEAST_DISK_BYTES = 10**9
# NCCL needs tens of megabytes of /dev/shm for each pair of GPUs without a direct link. Docker's default is 64 MB.
_NCCL_BYTES = 10**9


def compiler() -> str:
    require_compiler()
    return f"Triton builds its launcher with {compiler_name()}."


def disk(storage: Path) -> str:
    """`storage` is where run folders go. The temporary folder takes Ray's files and the compilers' caches."""
    temporary = Path(tempfile.gettempdir())
    speed = _write_and_read(storage, _LEAST_DISK_BYTES, "Free some space there, or choose another `output`.")
    _write_and_read(temporary, _LEAST_DISK_BYTES, "Free some space there, or set TMPDIR to another folder.")
    free, also_free = (size(shutil.disk_usage(folder).free) for folder in (storage, temporary))
    return f"{storage} has {free} free and writes {size(speed)}/s. {temporary} has {also_free} free."


def shared_memory(has_several_gpus: bool) -> str:
    remedy = "Give a container more: `--shm-size=16g` in Docker, or an emptyDir with `medium: Memory` in Kubernetes."
    _write_and_read(SHARED_MEMORY, _NCCL_BYTES if has_several_gpus else _WRITTEN_BYTES, remedy)
    free = shutil.disk_usage(SHARED_MEMORY).free
    caution = f" Several GPUs would need {size(_NCCL_BYTES)}." if free < _NCCL_BYTES else ""
    return f"{SHARED_MEMORY} has {size(free)} free.{caution}"


def _write_and_read(folder: Path, least_free: int, remedy: str) -> float:
    """Returns the write speed in bytes a second. Only a write reveals a full quota: the free space ignores it."""
    content = os.urandom(_WRITTEN_BYTES)
    try:
        if (free := shutil.disk_usage(folder).free) < least_free:
            raise MachineFault(f"{folder} has {size(free)} free, and needs at least {size(least_free)}.", remedy)
        with tempfile.TemporaryFile(dir=folder) as file:
            began = time.monotonic()
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
            seconds = time.monotonic() - began
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # So that the storage is read, not the cache.
            file.seek(0)
            if file.read() != content:
                raise MachineFault(f"A file in {folder} read back changed.", "Have that storage examined.")
    except OSError as error:
        raise MachineFault(f"{folder} cannot be written: {error.strerror}.", remedy) from None
    return _WRITTEN_BYTES / seconds
