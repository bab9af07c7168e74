"""Calls a function in a new process, which is killed with all its descendants when its time is up."""

import faulthandler
import os
import pickle
import pkgutil
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpu.cluster.actor import WorkerRaised
from gpu.doctor.results import TimedOut, log_tail
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import python_module
from grpo.errors import PermanentError


class ChildProcesses:
    """It imports no torch, so it also serves as a quick worker on each node of a cluster."""

    def __init__(self, interpreter: str | None = None, env: Mapping[str, str] | None = None) -> None:
        self._interpreter, self._env = interpreter or sys.executable, env or os.environ

    def call(self, function: str, arguments: tuple[Any, ...], seconds: float) -> tuple[Any, Exception | None]:
        """Calls `module:function` and returns (result, error). The error's lines after the first are a log."""
        with tempfile.TemporaryDirectory(prefix="grpoflow-doctor-") as name:
            request, answer, log, workdir = (Path(name, part) for part in ("request", "answer", "log", "workdir"))
            request.write_bytes(pickle.dumps((function, arguments)))
            workdir.mkdir()
            command = [*python_module(__name__, self._interpreter), str(request), str(answer)]
            process, deadline = Supervised(command, env=self._env, log=log, scratch=workdir), time.monotonic() + seconds
            try:
                while (is_running := process.is_running()) and time.monotonic() < deadline:
                    time.sleep(0.05)
            finally:
                process.close()
            if is_running:
                return None, TimedOut(f"It did not finish within {seconds:g} s.\n{log_tail(log)}")
            if not answer.exists():
                return None, WorkerRaised(f"Its process crashed.\n{log_tail(log)}")
            outcome: tuple[Any, Exception | None] = pickle.loads(answer.read_bytes())
            return outcome


def _answer(request: Path) -> tuple[Any, Exception | None]:
    try:
        function, arguments = pickle.loads(request.read_bytes())
        return pkgutil.resolve_name(function)(*arguments), None
    except PermanentError as fault:
        return None, fault
    except Exception as error:
        return None, WorkerRaised(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")


if __name__ == "__main__":
    faulthandler.enable()
    answered = pickle.dumps(_answer(Path(sys.argv[1])))
    Path(sys.argv[2]).write_bytes(answered)
    os._exit(0)  # Unloading torch takes a second, and a broken driver can hang in it.
