"""The clock for time limits. It stands still while the process does, as on a paused machine or in a suspended job."""

import os
import signal
import threading
import time
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import asyncio

_TICK_SECONDS = 0.25
_LONGEST_IDLE_SECONDS = 1.0


class _Tick(NamedTuple):
    monotonic: float
    cpu: float
    awake: float
    pid: int


_latest = _Tick(0.0, 0.0, 0.0, 0)


def awake() -> float:
    """As `time.monotonic`, except that a suspension of any length counts as a second."""
    global _latest
    if _latest.pid != os.getpid():  # The first call in this process.
        _latest = _Tick(time.monotonic(), time.process_time(), _latest.awake, os.getpid())
        threading.Thread(target=_keep_ticking, daemon=True, name="clock").start()
    return _next(_latest).awake


def new_event_loop() -> "asyncio.AbstractEventLoop":
    """With its timers on this clock, those of the user's async code included."""
    import asyncio

    class Loop(asyncio.SelectorEventLoop):
        def time(self) -> float:
            return awake()

    return Loop()


def _next(tick: _Tick) -> _Tick:
    # A long call that holds the interpreter's lock also keeps the ticks away, but it uses the CPU.
    now, cpu = time.monotonic(), time.process_time()
    return _Tick(now, cpu, tick.awake + min(now - tick.monotonic, _LONGEST_IDLE_SECONDS + cpu - tick.cpu), tick.pid)


def _keep_ticking() -> None:
    global _latest
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        time.sleep(_TICK_SECONDS)
        _latest = _next(_latest)
