"""Starts a fork server for one set of tools and one environment, and has it start and end episodes' processes."""

import signal
import subprocess
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import NamedTuple

from gpu.processes.reaper import stop_reaper
from gpu.processes.variables import episode_environment, python_module
from grpo.clock import awake
from grpo.errors import BadInput
from grpo.turns.calls import Schemas
from grpo.turns.code import EnvironmentCode

OUTSIDE_KILLS = (-signal.SIGKILL, -signal.SIGTERM)
_IMPORT_SECONDS = 600.0


class Forked(NamedTuple):
    """An episode's process."""

    pid: int
    connection: Connection
    server: "ForkServer"


class ForkServer:
    def __init__(self, code: EnvironmentCode, seconds: float) -> None:
        self.code = code
        self._control, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*python_module("gpu.environments.fork_server"), str(theirs.fileno())],
                env=episode_environment(),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._control.send((list(code.tools), code.environment, code.is_agent, seconds))
        self.schemas = self._schemas()

    def fork(self) -> Forked:
        connection, theirs = Pipe()
        with theirs:
            self._control.send(None)
            send_handle(self._control, theirs.fileno(), self._process.pid)
        return Forked(self._control.recv(), connection, self)

    def end(self, forked: Forked) -> int:
        """Returns its exit status."""
        with forked.connection:
            self._control.send(forked.pid)
            return int(self._control.recv())

    def close(self) -> None:
        if self._process.returncode is None:
            stop_reaper(self._process.pid)
        self._process.wait()
        self._control.close()

    def _schemas(self) -> Schemas:
        try:
            deadline = awake() + _IMPORT_SECONDS
            while not self._control.poll(1):
                if awake() > deadline:
                    raise BadInput(f"Importing the tools and the environment takes over {_IMPORT_SECONDS:g} s.")
            loaded: Schemas | BadInput = self._control.recv()
            if isinstance(loaded, BadInput):
                raise loaded
            return loaded
        except (EOFError, ConnectionError):
            status = self._process.wait()
            if status in OUTSIDE_KILLS:  # It is worth another try.
                raise ChildProcessError(f"Importing the tools and the environment {crash(status)}.") from None
            raise BadInput(f"Importing the tools and the environment {crash(status)}.") from None
        except BadInput:
            self.close()
            raise


def crash(status: int) -> str:
    return f"ended its process with {f'status {status}' if status >= 0 else signal.Signals(-status).name}"
