"""Prefect's process worker, except that it outlasts its server.

`prefect worker start` gives up after some minutes without an answer, and kills the runs that it has started.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import httpx
from prefect.utilities.processutils import setup_signal_handlers_worker
from prefect.workers.process import ProcessWorker

from flows.embedded import require_configured_server
from flows.terminal import say
from grpo.errors import BadInput


def main(pool: str, limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise BadInput("`--limit` must be at least 1.")
    require_configured_server()
    worker = ProcessWorker(work_pool_name=pool, limit=limit)
    for poll in (worker.get_and_submit_flow_runs, worker.sync_with_backend):
        setattr(worker, poll.__name__, _patient(poll))
    setup_signal_handlers_worker(os.getpid(), "the worker", say)
    with suppress(KeyboardInterrupt, asyncio.CancelledError):
        asyncio.run(worker.start(printer=say))


def _patient(poll: Callable[[], Awaitable[Any]]) -> Callable[[], Awaitable[None]]:
    async def patient() -> None:
        try:
            await poll()
        except httpx.HTTPError as error:
            say(f"The Prefect server does not answer, and is asked again: {error!r}")

    return patient
