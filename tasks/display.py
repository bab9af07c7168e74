"""Keeps all that people watch a run by up to date: Prefect's artifacts, report.html and the trackers."""

import logging
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from prefect import get_run_logger

from checkpoints.report.page import write_report
from grpo.errors import Paused, RunCancelled
from tasks.artifacts import artifacts_of, links_to, progress_of
from tasks.run import Run
from tasks.server_link import ServerLink
from tasks.trackers.following import Followers

_REFRESH_SECONDS = 15
_LARGEST_SHARE = 0.02
_LAST_ARTIFACTS_SECONDS = 15
_SECONDS_AFTER_A_SIGNAL = 2


class Display:
    def __init__(self, run: Run) -> None:
        self._run, self._due = run, 0.0

    def __enter__(self) -> Self:
        logging.getLogger("prefect.task_runs").addFilter(_keep_completions_local)
        get_run_logger().info("The run folder is %s", self._run.folder.path)
        self._followers, self._server = Followers(self._run), ServerLink(self._run)
        self.refresh()
        self._due = 0.0  # So that the first step shows at once.
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        tolerantly("A tracker", lambda: self._followers.finish(error))
        is_interrupt = error is not None and not isinstance(error, Exception)
        if not is_interrupt:
            self._draw()
        if error is not None:
            is_cancelled = is_interrupt or isinstance(error, RunCancelled)
            ending = "paused" if isinstance(error, Paused) else "cancelled" if is_cancelled else "failed"
            self._server.show([progress_of(self._run, ending)])
        if error is None and (publications := self._run.log.record.publications):
            self._server.show([links_to(publications)])
        self._server.close(
            _SECONDS_AFTER_A_SIGNAL if is_interrupt else _LAST_ARTIFACTS_SECONDS, is_hurried=is_interrupt
        )
        tolerantly("The list of events", self._server.report_outages)

    def refresh(self) -> None:
        began = time.monotonic()
        if began < self._due:
            return
        tolerantly("A tracker", self._followers.report_trouble)
        self._server.report_outages()
        self._draw()
        update_report(self._run)
        # Less often in a long run, so that this never takes more than a small share of the time.
        self._due = began + max(_REFRESH_SECONDS, (time.monotonic() - began) / _LARGEST_SHARE)

    def _draw(self) -> None:
        tolerantly("An artifact", lambda: self._server.show([*artifacts_of(self._run)]))


def _keep_completions_local(record: logging.LogRecord) -> bool:
    """Prefect logs the end of every task. In the UI, seven such lines a step would bury the step's own line."""
    if record.msg == "Finished in state Completed()":
        record.send_to_api = False
    return True


def update_report(run: Run) -> None:
    tolerantly("The report", lambda: write_report(run.folder, run.log.record, run.log.metrics))


def tolerantly(what: str, update: Callable[[], object]) -> None:
    try:
        update()
    except Exception as error:  # A picture is no reason to stop training.
        get_run_logger().warning("%s was not updated: %r", what, error)
