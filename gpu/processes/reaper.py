"""Keeps a process that runs the user's code from leaving any other behind, however it ends."""

import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

from gpu.processes.supervisor import adopt_orphans, die_with_parent, end_descendants, reap

_AWAITED = {signal.SIGTERM, signal.SIGCHLD}


def fork_under_reaper() -> None:
    """Returns in a child, which does the work. This process stays behind as its reaper, and ends as the child does.

    Before that, the reaper kills all that the child has started. `stop_reaper` makes it end early, and so does its
    parent's death.
    """
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    adopt_orphans()
    die_with_parent(signal.SIGTERM)
    if not (child := os.fork()):
        die_with_parent()
        os.setpgid(0, 0)  # A signal that the user's code sends to its own group must not reach the reaper.
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        return
    try:
        # So that the child's death closes its connections.
        os.closerange(3, max(int(file.name) for file in Path("/proc/self/fd").iterdir()) + 1)
        _end_with(_status_of(child))
    finally:
        os._exit(1)


def stop_reaper(pid: int) -> None:
    for number in (signal.SIGTERM, signal.SIGCONT):
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _status_of(child: int) -> int:
    status = None
    while status is None and signal.sigwait(_AWAITED) == signal.SIGCHLD:
        status = reap().get(child)
    if status is None:
        os.kill(child, signal.SIGKILL)
        status = os.waitpid(child, 0)[1]
    end_descendants()
    return os.waitstatus_to_exitcode(status)


def _end_with(status: int) -> None:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    os._exit(status)
