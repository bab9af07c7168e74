"""The NVIDIA cards of this machine, found without torch, which reports none when it cannot use them."""

import ctypes
import errno
import os
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_NVIDIA_SMI_SECONDS = 60
_PCI_DEVICES, _DEVICE_FILES = Path("/sys/bus/pci/devices"), Path("/dev")
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803


@dataclass(frozen=True)
class Cards:
    count: int
    driver: str | None
    """Its version, such as 580.65.06."""
    cuda: tuple[int, int] | None
    """The newest CUDA that the driver's library supports. None if that library is missing."""
    has_mismatch: bool
    """The kernel module and the libraries are of different versions."""
    lacks_module: bool
    """The cards are on the PCI bus, but NVIDIA's kernel module is not bound to them."""


def find_cards() -> Cards | None:
    """None also for a container or a Slurm job that was not given the host's cards."""
    listing, (status, counted, cuda) = _nvidia_smi(), _ask_libcuda()
    versions = re.findall(r"^.+, (\d+\.[\d.]+)\s*$", listing, re.MULTILINE)
    reachable = max(len(versions), counted, sum(map(_is_ours, _DEVICE_FILES.glob("nvidia[0-9]*"))))
    mismatch = "version mismatch" in listing or status == _CUDA_ERROR_SYSTEM_DRIVER_MISMATCH
    if count := reachable or int(mismatch) or _cards_without_module():
        return Cards(count, next(iter(versions), None), cuda, mismatch, not reachable and not mismatch)
    return None


def are_hidden(count: int | None = None) -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides all `count` cards. CUDA stops reading it at the first invalid entry."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return False
    first = visible.partition(",")[0].strip()
    if first.isdecimal():
        return count is not None and int(first) >= count
    return not first.startswith(("GPU-", "MIG-"))


def _nvidia_smi() -> str:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_NVIDIA_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr


def _ask_libcuda() -> tuple[int | None, int, tuple[int, int] | None]:
    """The status of `cuInit`, the number of cards, and the CUDA version."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None, 0, None
    count, version = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    if not (status := library.cuInit(0)):
        library.cuDeviceGetCount(ctypes.byref(count))
    return status, count.value, (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _is_ours(device: Path) -> bool:
    """Only EPERM means that a cgroup withholds the card. With any other error, the card is ours but faulty."""
    try:
        os.close(os.open(device, os.O_RDONLY))
    except OSError as error:
        return error.errno != errno.EPERM
    return True


def _cards_without_module() -> int:
    """Skips cards bound to NVIDIA's module or VFIO: if they cannot be reached from here, they are someone else's."""
    count = 0
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            is_taken = (device / "driver").resolve().name in ("nvidia", "vfio-pci")
            count += vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS) and not is_taken
    return count
