"""Runs a command, and watches how much memory it takes."""

import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch

_SAMPLE_SECONDS = 0.2


@dataclass(frozen=True)
class Watched:
    status: int
    output: str
    began: float
    memory: list[tuple[float, int]]
    """The time and the bytes in use: of the GPU, or else of the command's processes together."""

    def peak_gigabytes(self, until: float = float("inf")) -> float:
        return max(used for at, used in self.memory if at <= until) / 1e9


def watch(command, *, on_gpu: bool, **options) -> Watched:
    idle = torch.cuda.device_memory_used(0) if on_gpu else 0
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        began, memory = time.time(), []
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, **options)
        while process.poll() is None:
            memory.append((time.time(), torch.cuda.device_memory_used(0) - idle if on_gpu else _resident(process)))
            time.sleep(_SAMPLE_SECONDS)
        log.seek(0)
        return Watched(process.returncode, log.read(), began, memory)


def _resident(root: psutil.Process) -> int:
    """Without mapped files, which the processes share."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total
