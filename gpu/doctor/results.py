"""How a check ends. It returns what it measured, raises `LeftOut`, or fails by raising anything else."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from grpo.errors import PermanentError

_LOG_LINES = 40


@dataclass(frozen=True)
class Result:
    name: str
    status: Literal["pass", "fail", "skip"]
    detail: str
    """What was measured, what went wrong, or why the check was left out."""
    seconds: float
    remedy: str | None = None
    log: str | None = None
    """The traceback, or the failed process's last output. Copied here, as the doctor's log files are deleted."""


class LeftOut(PermanentError):
    """The check does not apply here. The message says why."""


class TimedOut(PermanentError):
    """A check's processes were killed at its time limit."""


def log_tail(log: Path) -> str:
    """The log's last lines or, after a crash, the lines around the start of the crash report."""
    lines = log.read_text(errors="replace").splitlines() if log.exists() else []
    crashes = [at for at, line in enumerate(lines) if line.startswith("Fatal Python error")]
    end = min(crashes[0] + _LOG_LINES // 2, len(lines)) if crashes else len(lines)
    return "\n".join(lines[max(end - _LOG_LINES, 0) : end])
