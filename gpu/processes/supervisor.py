"""Runs a server so that it and all its descendants end with this process, even if this one is killed.

A small supervisor stands between the two, in a session of its own. It holds one end of a pipe that only this process
keeps open. When the pipe closes, or the server exits, it kills everything below it and removes the scratch folder.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil

from gpu.processes.variables import python_module

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_SECONDS = 30


class Supervised:
    def __init__(
        self,
        command: Sequence[str],
        *,
        env: Mapping[str, str],
        log: Path | None,
        scratch: Path,
        pass_fds: Sequence[int] = (),
        grace_seconds: float = 0,
    ) -> None:
        """The server runs in `scratch`. With `grace_seconds` it gets a SIGTERM first, and that long to exit."""
        self._scratch, self._grace = scratch, grace_seconds
        with log.open("ab") if log else nullcontext() as output:
            self._supervisor = subprocess.Popen(
                [*python_module("gpu.processes.supervisor"), str(grace_seconds), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                cwd=scratch,
                pass_fds=pass_fds,
                start_new_session=True,
            )

    def is_running(self) -> bool:
        return self._supervisor.poll() is None

    def close(self) -> None:
        assert self._supervisor.stdin
        self._supervisor.stdin.close()
        self._supervisor.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self._supervisor.wait(self._grace + _PATIENCE_SECONDS)
        if self._supervisor.returncode != 0:  # It was killed or frozen itself, so its work is left to do.
            _kill(process for process in psutil.process_iter() if _session_of(process) == self._supervisor.pid)
            self._supervisor.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)


def die_with_parent(number: int = signal.SIGKILL) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)


def adopt_orphans() -> None:
    """Descendants whose parents die then become this process's children, and cannot slip away."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def reap() -> dict[int, int]:
    """Collects the children that have ended, which would keep their pids. Returns their wait statuses."""
    ended: dict[int, int] = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = found[1]
    return ended


def end_descendants() -> None:
    """After `adopt_orphans`. With no child left, which is the usual case, it takes one system call."""
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                _kill(psutil.Process().children(recursive=True))


def kill_tree(pid: int) -> None:
    """Returns once they are gone, and their GPU memory with them."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        _kill([root, *root.children(recursive=True)])


def _kill(processes: Iterable[psutil.Process]) -> None:
    killed = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
            killed.append(process)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for process in killed:
        with suppress(psutil.NoSuchProcess):
            while (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ) and time.monotonic() < deadline:
                time.sleep(0.01)


def _session_of(process: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getsid(process.pid)
    return None


def _ask_to_end(grace_seconds: float) -> None:
    """Asks the server and its children. A Prefect worker's children are flow runs, which then record why they stop."""
    asked = psutil.Process().children()
    with suppress(psutil.NoSuchProcess):
        asked += [child for server in asked for child in server.children()]
    for process in asked:
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    psutil.wait_procs(asked, grace_seconds)


def _supervise(grace_seconds: float, command: list[str]) -> None:
    scratch = Path.cwd()
    adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, close_fds=False)
    try:
        while server.pid not in reap() and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    finally:
        if grace_seconds:
            _ask_to_end(grace_seconds)
        end_descendants()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _supervise(float(sys.argv[1]), sys.argv[2:])
