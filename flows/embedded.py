"""Gives a flow that is run from the command line a Prefect server: the configured one, else one of its own."""

import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

import prefect
from prefect.exceptions import PrefectHTTPStatusError, TerminationSignal
from prefect.settings import (
    PREFECT_API_AUTH_STRING,
    PREFECT_API_URL,
    PREFECT_LOCAL_STORAGE_PATH,
    get_current_settings,
    temporary_settings,
)

from checkpoints.files import whole_file
from checkpoints.space import require_room_for_temporary_files
from flows.exiting import HAS_BACKLOG
from flows.password import FILE_NAME, new_password
from flows.prefect_server import PrefectServer
from gpu.processes.variables import child_environment, without_proxy
from grpo.errors import BadInput, PermanentError, RetriesSpent, StorageFailed

Result = TypeVar("Result")

_EMBEDDED = {
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT__SERVER_FINAL": "1",
    "PREFECT_SERVER_UI_ENABLED": "false",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
}


class PrefectSession:
    """Entering only starts the server, so that other work can go on while it comes up."""

    def __enter__(self) -> Self:
        require_room_for_temporary_files()
        settings = get_current_settings()
        self._server: PrefectServer | None = None
        if settings.api.url:
            return self
        # Every run gets a database of its own, as a copy of an empty one: creating the tables takes seconds.
        self._empty_database = Path(settings.home) / f"grpoflow-empty-{prefect.__version__}.db"
        self._scratch = Path(tempfile.mkdtemp(prefix="grpoflow-prefect-"))
        with suppress(FileNotFoundError, PermissionError):
            shutil.copyfile(self._empty_database, self._scratch / "prefect.db")
        env = {name: value for name, value in child_environment().items() if not name.startswith("PREFECT_")}
        env |= _EMBEDDED | {"PREFECT_HOME": str(self._scratch)}
        self._log = tempfile.NamedTemporaryFile(prefix="grpoflow-prefect-", suffix=".log")
        self._password = new_password()
        # Slurm and systemd signal every process of a job. The flow needs its server until it has stopped.
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            self._server = PrefectServer(env, Path(self._log.name), self._password, scratch=self._scratch)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._server:
            self._server.process.close()
            self._log.close()

    def run(self, flow: Callable[[], Result]) -> Result:
        """Raises only `PermanentError` and `KeyboardInterrupt`. Prefect has logged the traceback of anything else."""
        try:
            with self._connected():
                return flow()
        except TerminationSignal:
            raise KeyboardInterrupt from None
        except PermanentError:
            raise
        except Exception as error:
            raise RetriesSpent(f"{type(error).__name__}: {error}") from error

    @contextmanager
    def _connected(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._server:
                stack.enter_context(self._own_settings())
            else:
                require_configured_server()
            try:
                yield
            finally:
                _drain()

    def _own_settings(self) -> AbstractContextManager[object]:
        assert self._server
        self._server.wait_until_ready()
        if not os.access(self._empty_database, os.F_OK):
            self._keep_empty_database()
        os.environ.update(without_proxy(os.environ))
        # Prefect stores the exception of every failed task, and would leave those in the user's home.
        ours: dict[Any, Any] = {PREFECT_API_URL: self._server.api_url, PREFECT_API_AUTH_STRING: self._password}
        return temporary_settings(ours | {PREFECT_LOCAL_STORAGE_PATH: self._scratch})

    def _keep_empty_database(self) -> None:
        with (
            suppress(StorageFailed, sqlite3.Error),
            whole_file(self._empty_database) as copy,
            closing(sqlite3.connect(self._scratch / "prefect.db")) as database,
        ):
            database.execute("VACUUM INTO ?", [str(copy)])


def require_configured_server() -> None:
    if not get_current_settings().api.url:
        raise BadInput("No Prefect server is configured. Set PREFECT_API_URL, or start one with `grpoflow up`.")
    with prefect.get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise PermanentError(
                f"The configured Prefect server, {client.api_url}, does not answer: {error}. "
                "Start it, or unset PREFECT_API_URL to use an embedded one."
            )
        try:
            client.api_version()
        except PrefectHTTPStatusError as error:
            raise PermanentError(
                f"The configured Prefect server, {client.api_url}, answers {error.response.status_code}. If it has a "
                f"password, set PREFECT_API_AUTH_STRING. That of `grpoflow up` is in PREFECT_HOME/{FILE_NAME}."
            ) from None


def _drain() -> None:
    """Prefect's background senders would otherwise go on, and complain, after their server has gone."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    drains: list[Any] = [worker.drain_all(timeout=0) for worker in (APILogWorker, EventsWorker)]
    is_signal = isinstance(sys.exception(), KeyboardInterrupt | TerminationSignal)
    if wait([future for _, unfinished in drains for future in unfinished], 2 if is_signal else 15).not_done:
        HAS_BACKLOG.set()
