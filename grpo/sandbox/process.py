"""Starts a sandboxed process, and ends it when it goes past a limit."""

import json
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from grpo.clock import awake
from grpo.sandbox.bubblewrap import HARNESS, PACKAGES, PYTHON, SCRATCH, bubblewrap, is_switched_off, unavailable
from grpo.sandbox.syscalls import seccomp_filter

OUTPUT_BYTES = 2**24
_MOST_THREADS, _MOST_FILES = 64, 10_000
_WAITING_FACTOR, _START_SECONDS = 3, 2
# Most programs are over by then, and finding the process takes milliseconds.
_UNWATCHED_SECONDS = 0.1
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
_START = f"import sys; sys.path.append({str(HARNESS.parent)!r}); import inside.start as s; s.main()"


@dataclass(frozen=True)
class Limits:
    seconds: float = 5.0
    """Of CPU time."""
    megabytes: int = 1024
    """Of address space."""

    @property
    def wall_seconds(self) -> float:
        """For a program that only waits. Time in the queue for a core does not count."""
        return _WAITING_FACTOR * self.seconds + _START_SECONDS

    def __post_init__(self) -> None:
        for name, least, most in (("seconds", 0.1, 3600), ("megabytes", 64, 10**6)):
            value = getattr(self, name)
            if type(value) not in (int, float) or not least <= value <= most:
                raise ValueError(f"`{name}` is a number from {least} to {most}, and not {value!r}")


@dataclass(frozen=True)
class Result:
    status: int
    """The exit status, which is 0 only if the program has ended well."""
    stdout: str
    stderr: str
    limit: str | None = None
    """The limit that it was stopped at: time, threads, files or output. A lack of memory is its own `MemoryError`."""


class Sandboxed:
    """Its input and output are nameless files, so that it never waits for this process."""

    def __init__(self, job: dict[str, Any], limits: Limits, stdin: str = "", pipes: Sequence[int] = ()) -> None:
        self._limits, self._held = limits, ExitStack()
        self._limit: str | None = None
        self._inner: psutil.Process | None = None
        self.queued_seconds = 0.0
        job = job | {"packages": PACKAGES, "pipes": [*pipes], "file_bytes": OUTPUT_BYTES}
        job |= {"memory_bytes": int(limits.megabytes * 2**20), "seconds": math.ceil(limits.seconds) + _START_SECONDS}
        try:
            self._stdout, self._stderr, self._job = self._file(), self._file(), self._file(json.dumps(job).encode())
            self._start(self._file(stdin.encode(errors="replace")), pipes)
        except BaseException:
            self._held.close()
            raise
        self._began = awake()

    def is_running(self, excused: float) -> bool:
        """Also holds it to its limits. `excused` is the time for which it, or its partner, has had no core."""
        if self._process.poll() is None and not self._limit and (limit := self._passed_limit(excused)):
            self._limit = limit
            self._kill()
        return self._process.returncode is None

    def result(self) -> Result:
        """Raises if the sandbox did not start, which is no fault of the program's."""
        stdout, stderr, status = _contents(self._stdout), _contents(self._stderr), self._process.returncode
        if _contents(self._job) and (self._limit or status not in (-signal.SIGKILL, 128 + signal.SIGKILL)):
            raise unavailable(stderr.decode(errors="replace")[-500:] or f"it ended with status {status}")
        limit = self._limit or ("output" if max(len(stdout), len(stderr)) >= OUTPUT_BYTES else None)
        status = 128 - status if status < 0 else status or int(limit is not None)
        return Result(status, stdout.decode(errors="replace"), stderr.decode(errors="replace"), limit)

    def close(self) -> None:
        with self._held:
            if self._process.poll() is None or is_switched_off():
                self._kill()
            self._process.wait()

    def _start(self, stdin: IO[bytes], pipes: Sequence[int]) -> None:
        command, shared = [PYTHON, "-S", "-P", "-c", _START, str(self._job.fileno())], [self._job.fileno(), *pipes]
        folder = "/"
        if is_switched_off():
            folder = self._held.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        else:
            try:
                shared.append(self._file(seccomp_filter()).fileno())
            except OSError as error:
                raise unavailable(error) from None
            command = [*bubblewrap(shared[-1]), *command]
        streams: dict[str, Any] = {"stdin": stdin, "stdout": self._stdout, "stderr": self._stderr}
        self._process = subprocess.Popen(
            command, **streams, env=_ENVIRONMENT, cwd=folder, pass_fds=shared, start_new_session=True
        )

    def _file(self, content: bytes = b"") -> IO[bytes]:
        file = self._held.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file.write(content)
        file.seek(0)
        return file

    def _program(self) -> psutil.Process | None:
        if self._inner is None:
            outer = psutil.Process(self._process.pid)
            self._inner = outer if is_switched_off() else next(iter(outer.children()), None)
        return self._inner

    def _passed_limit(self, excused: float) -> str | None:
        if (seconds := awake() - self._began) > self._limits.wall_seconds + excused:
            return "time"
        with suppress(psutil.NoSuchProcess, OSError):  # It has just ended.
            if seconds > _UNWATCHED_SECONDS and (program := self._program()):
                if sum(program.cpu_times()[:2]) > self._limits.seconds:
                    return "time"
                if program.num_threads() > _MOST_THREADS:
                    return "threads"
                with suppress(FileNotFoundError):  # Not every kernel keeps this count.
                    self.queued_seconds = int(Path(f"/proc/{program.pid}/schedstat").read_text().split()[1]) / 1e9
                # Until the sandbox is set up, that path leads to the machine's own folder.
                scratch = f"/proc/{program.pid}/root{SCRATCH}"
                if not os.path.samefile(scratch, SCRATCH) and program.exe() == PYTHON:  # noqa: PTH121
                    return "files" if (usage := os.statvfs(scratch)).f_files - usage.f_ffree > _MOST_FILES else None
        return None

    def _kill(self) -> None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            if not is_switched_off() and (program := self._program()):
                program.kill()  # bubblewrap then waits for it, so nothing is left once that has ended.
            else:
                os.killpg(self._process.pid, signal.SIGKILL)


def wait_for(processes: Sequence[Sandboxed]) -> None:
    began = awake()
    while True:
        excused = sum(process.queued_seconds for process in processes)
        if not sum(process.is_running(excused) for process in processes):
            return
        time.sleep(min(0.001 + (awake() - began) / 30, 0.02))


def _contents(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(OUTPUT_BYTES)
