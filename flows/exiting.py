"""Ends a command's process with the command's own status."""

import gc
import os
import sys
import threading
from contextlib import suppress

HAS_BACKLOG = threading.Event()
"""Set if Prefect still holds events for a server that does not answer. It would wait for that at exit, without end."""


def exit_with(status: int) -> None:
    if not HAS_BACKLOG.is_set():
        gc.freeze()  # Or Python would spend a second on scanning what torch and Prefect have made.
        sys.exit(status)
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
