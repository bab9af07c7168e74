"""The one Ray actor. It wraps a plain object, and gives it a log file and a heartbeat."""

import faulthandler
import os
import pickle
import sys
import traceback
from typing import Any

from gpu.cluster.calls import BUILD
from gpu.cluster.messages import Spawn
from gpu.cluster.topology import node_name
from gpu.processes.streams import forgiving_stream
from gpu.processes.variables import enter_environment
from grpo.errors import MicrobatchTooLarge, PermanentError


class WorkerRaised(Exception):
    """Any exception of a worker but our own. As text, since the flow's process may lack its class."""


class WorkerActor:
    def set_up(self, message: bytes) -> bytes:
        spawn: Spawn = pickle.loads(message)
        with spawn.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.stdout, sys.stderr = map(forgiving_stream, (1, 2))  # Ray has pointed them at files of its own.
        faulthandler.enable()
        enter_environment(spawn.env)
        os.chdir(spawn.workdir if spawn.workdir.is_dir() else spawn.log.parent)
        return pickle.dumps((node_name(), os.getpid()))

    def ping(self) -> None:
        """Its return is the sign of life."""

    def call(self, payload: bytes) -> bytes:
        result: Any = None
        try:
            method, arguments = pickle.loads(payload)
            if method == BUILD:
                self._object = arguments[0](*arguments[1:])
            else:
                result = getattr(self._object, method)(*arguments)
        except (PermanentError, MicrobatchTooLarge) as fault:
            traceback.print_exc()
            result = fault
        except Exception as error:
            traceback.print_exc()
            result = WorkerRaised(f"{type(error).__name__}: {error}\n{traceback.format_exc()}")
        return pickle.dumps(result)
