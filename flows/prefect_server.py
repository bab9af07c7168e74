"""A Prefect server on loopback that is kept running, and ends with this process."""

import socket
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import httpx

from flows.server_watchdog import START_SECONDS
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import python_module
from grpo.clock import awake
from grpo.errors import BadInput, PermanentError

# Recorded one at a time, a long run's task events fall behind and jam SQLite.
_BATCHED_RECORDING = {
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "200",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "200",
}


class PrefectServer:
    def __init__(
        self,
        env: Mapping[str, str],
        log: Path,
        password: str,
        *,
        port: int = 0,
        scratch: Path | None = None,
        grace_seconds: float = 0,
    ) -> None:
        """Returns at once. Port 0 is any free one."""
        self._log = log
        try:
            # Bound here and handed over, so that no other process can take the port in between.
            listener = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise BadInput(f"Port {port} cannot be used: {error}") from None
        with listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.api_url = f"{self.url}/api"
            own = {"PREFECT_UI_API_URL": "/api", "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": self.url}
            own["PREFECT_SERVER_API_AUTH_STRING"] = password  # Every account on the machine can reach loopback.
            self.process = Supervised(
                [*python_module("flows.server_watchdog"), str(listener.fileno())],
                env=_BATCHED_RECORDING | dict(env) | own,
                log=log,
                scratch=scratch or Path(tempfile.mkdtemp(prefix="grpoflow-prefect-")),
                pass_fds=[listener.fileno()],
                grace_seconds=grace_seconds,
            )

    def wait_until_ready(self) -> None:
        deadline = awake() + START_SECONDS
        while self.process.is_running() and awake() < deadline:
            with suppress(httpx.TransportError):
                if httpx.get(f"{self.api_url}/health", trust_env=False, timeout=2).is_success:
                    return
            time.sleep(0.1)
        raise PermanentError(f"The Prefect server did not start:\n{self._log.read_text(errors='replace')[-2000:]}")
