"""Tools and environments for tests. Each episode's process imports this."""

import asyncio
import os
import random
import signal
import subprocess
import time
from pathlib import Path
from typing import Literal


def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first,
            which is needed.
        b (int): The second.
    """
    if log := os.environ.get("CALL_LOG"):
        with Path(log).open("a") as file:
            file.write(f"{a}\n")
    return a + b


async def later(seconds: float) -> dict:
    await asyncio.sleep(seconds)
    return {"slept": seconds}


_said = []


def echo(text: str, times: int = 1) -> str:
    _said.append(text)
    return text * times


def said() -> list:
    return _said


def own_pid() -> int:
    return os.getpid()


def misbehave(
    how: Literal["raise", "exit", "crash", "hang", "ignore", "kill", "kill once", "surrogate", "lazy"],
    pid_file: str = "",
) -> str:
    if how == "kill once":
        if Path(pid_file).exists():
            return "survived"
        Path(pid_file).touch()
        how = "kill"
    if how == "raise":
        raise KeyError("no such thing")
    if how == "lazy":
        return (word for word in how)
    if how == "exit":
        raise SystemExit(3)
    if how in ("crash", "kill"):
        os.kill(os.getpid(), signal.SIGBUS if how == "crash" else signal.SIGKILL)
    if how == "ignore":
        Path(pid_file).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
    while how != "surrogate":
        try:  # noqa: SIM105
            time.sleep(600)
        except Exception:
            pass
    return "half \ud83d"


class Counting:
    """Rewards letters, and ends at an action with a digit."""

    def __init__(self, closed=None):
        self._closed = closed

    def reset(self, **row):
        return f"Start at {random.randrange(1000)}."

    def step(self, action):
        if action in ("hang", "crash", "raise"):
            misbehave(action)
        return f"Now {random.randrange(1000)}.", sum(map(str.isalpha, action)) / 8, any(map(str.isdigit, action))

    def close(self):
        if self._closed:
            Path(self._closed, str(os.getpid())).touch()
