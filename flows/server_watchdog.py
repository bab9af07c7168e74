"""Runs a Prefect server, and starts it again when it has died or frozen.

This process keeps the listening socket, so clients wait meanwhile and are not refused.
"""

import socket
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException

from gpu.processes.variables import large_python_module
from grpo.clock import awake

START_SECONDS = 300
_SILENCE_SECONDS = 45
_POLL_SECONDS = 2
_MOST_FAILED_STARTS = 5


def main(descriptor: int) -> None:
    listener = socket.socket(fileno=descriptor)
    application = ["--factory", "prefect.server.api.server:create_app", "--log-level", "warning"]
    command, tries = [*large_python_module("uvicorn"), *application, "--fd", str(descriptor)], 1
    while tries:
        with subprocess.Popen(command, pass_fds=[descriptor]) as server:
            tries = _MOST_FAILED_STARTS if _watch(server, listener.getsockname()[1]) else tries - 1
            server.kill()
        print("The Prefect server has died or frozen." + " It is started again." * bool(tries), flush=True)


def _watch(server: "subprocess.Popen[bytes]", port: int) -> bool:
    """Returns once it is dead or silent, and says whether it has ever answered."""
    has_answered, deadline = False, awake() + START_SECONDS
    while server.poll() is None and awake() < deadline:
        if _answers(port):
            has_answered, deadline = True, awake() + _SILENCE_SECONDS
        with suppress(subprocess.TimeoutExpired):
            server.wait(_POLL_SECONDS * has_answered or 0.1)
    return has_answered


def _answers(port: int) -> bool:
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, _POLL_SECONDS)) as connection:
        connection.request("GET", "/api/health")
        return bool(connection.getresponse().status)
    return False


if __name__ == "__main__":
    main(int(sys.argv[1]))
