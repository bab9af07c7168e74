"""The one Ray actor. It wraps a plain object, and gives it a log file and a pulse."""

import faulthandler
import os
import pickle
import pkgutil
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

from gpu.cluster.messages import Spawn
from gpu.cluster.pulse import BEAT_SECONDS, beat
from grpo.errors import LastingFault

BUILD = "__init__"


class WorkerRaised(Exception):
    """Any exception of a worker but our own. As text, since the flow's process may lack its class."""


class Host:
    def settle_in(self, spawn: Spawn) -> bytes:
        with spawn.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        _print_to_descriptors()
        faulthandler.enable()
        os.environ.update(spawn.env)
        os.chdir(spawn.workdir)
        threading.Thread(target=_beat_forever, args=(spawn.pulse,), daemon=True).start()
        return pickle.dumps((socket.gethostname(), os.getpid()))

    def call(self, payload: bytes) -> bytes:
        """Runs on the main thread, where the signals that math-verify times itself with can reach it."""
        result: Any = None
        try:
            method, arguments = pickle.loads(payload)
            if method == BUILD:
                self._object = pkgutil.resolve_name(arguments[0])(*arguments[1:])
            else:
                result = getattr(self._object, method)(*arguments)
        except LastingFault as fault:
            traceback.print_exc()
            result = fault
        except Exception as error:
            traceback.print_exc()
            result = WorkerRaised(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
        return pickle.dumps(result)


def _print_to_descriptors() -> None:
    """Ray has pointed Python's streams at files of its own."""
    sys.stdout, sys.stderr = (
        open(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        for descriptor in (1, 2)
    )


def _beat_forever(file: Path) -> None:
    while True:
        beat(file)
        time.sleep(BEAT_SECONDS)
