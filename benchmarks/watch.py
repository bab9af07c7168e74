"""Runs a command, and watches how much memory it takes."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch

_SAMPLE_SECONDS = 0.2
_PATIENCE_SECONDS = 15


@dataclass(frozen=True)
class Watched:
    status: int
    output: str
    began: float
    memory: list[tuple[float, int]]
    """The time and the bytes in use: of the GPU, or else of the command's processes together."""

    def peak_gigabytes(self, until: float = float("inf")) -> float:
        return max(used for at, used in self.memory if at <= until) / 1e9


def watch(command, *, on_gpu: bool, until=None, echo=False, **options) -> Watched:
    """Once `until()` holds, the command is killed, and counts as a success. `echo` shows its output as it comes."""
    idle = torch.cuda.device_memory_used(0) if on_gpu else 0
    with tempfile.NamedTemporaryFile() as log, open(log.name, errors="replace") as reader:  # noqa: PTH123
        began, memory, output, is_stopped = time.time(), [], "", False
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, **options)
        while process.poll() is None:
            memory.append((time.time(), torch.cuda.device_memory_used(0) - idle if on_gpu else _resident(process)))
            time.sleep(_SAMPLE_SECONDS)
            output += _news(reader, echo)
            if until and until():
                is_stopped = True
                _kill(process)
        return Watched(0 if is_stopped else process.returncode, output + _news(reader, echo), began, memory)


def _news(reader, echo: bool) -> str:
    text = reader.read()
    if echo:
        sys.stdout.write(text)
    return text


def _kill(process: psutil.Popen) -> None:
    """A flow's other processes then end by themselves, and clear their scratch folders away."""
    with suppress(psutil.NoSuchProcess):
        others = process.children(recursive=True)
        process.kill()
        process.wait()
        psutil.wait_procs(others, _PATIENCE_SECONDS)


def _resident(root: psutil.Process) -> int:
    """Without mapped files, which the processes share."""
    total = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total
