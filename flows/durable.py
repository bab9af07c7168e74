"""A flow whose outcome is its own, whatever becomes of the Prefect server that it reports to.

Once the flow's function has ended, Prefect tries for minutes to reach a silent server, and then raises that error in
place of the result. Here it gets a time limit, and the caller gets what the function returned or raised.
"""

import functools
import logging
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from prefect import Flow
from prefect.exceptions import TerminationSignal
from prefect.states import Cancelled

from grpo.errors import BadInput, NightFailed, RunCancelled
from tasks.signals import raise_any_signal_behind

_SECONDS_AFTER_A_SIGNAL = 8
_SECONDS_WITH_A_CALLER = 20
# A deployment's run has nobody waiting for it, and its state in the UI is all that anyone sees.
_SECONDS_OTHERWISE = 300


class _ServerSilent(BaseException):
    """No retry of Prefect's catches it."""


class _Ending:
    def __init__(self, seconds: float) -> None:
        self.outcome: Future[Any] = Future()
        self._seconds, self.is_reported = seconds, threading.Event()

    def limit_the_report(self) -> None:
        if threading.current_thread() is threading.main_thread():
            is_signal = isinstance(self.outcome.exception(), KeyboardInterrupt | TerminationSignal)
            signal.signal(signal.SIGRTMIN, self._give_up)
            seconds = _SECONDS_AFTER_A_SIGNAL if is_signal else self._seconds
            threading.Thread(target=self._interrupt, args=[seconds], daemon=True).start()

    def _interrupt(self, seconds: float) -> None:
        """Again and again, as Prefect next tries to report the interruption, and at exit its queues."""
        while not self.is_reported.wait(seconds):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGRTMIN)
            seconds = 0.5

    def _give_up(self, *_: object) -> None:
        if not self.is_reported.is_set():
            raise _ServerSilent("The Prefect server does not answer.")


_CALLERS: ContextVar[_Ending | None] = ContextVar("ending", default=None)


class DurableFlow(Flow[..., Any]):
    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        super().__init__(_recorded(fn), persist_result=False, **options)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        token = _CALLERS.set(ending := _Ending(_SECONDS_WITH_A_CALLER))
        try:
            super().__call__(*arguments, **keywords)
        except (Exception, _ServerSilent) as error:
            raise_any_signal_behind(error)
            if not ending.outcome.done():
                raise
        finally:
            ending.is_reported.set()
            _CALLERS.reset(token)
        return ending.outcome.result(0)


def _recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def recorded(*arguments: Any, **keywords: Any) -> Any:
        ending = _CALLERS.get() or _Ending(_SECONDS_OTHERWISE)
        for name in ("prefect.flow_runs", "prefect.task_runs"):
            logging.getLogger(name).addFilter(_is_worth_logging)
        try:
            ending.outcome.set_result(function(*arguments, **keywords))
        except BaseException as error:
            ending.outcome.set_exception(error)
        ending.limit_the_report()
        if isinstance(cancellation := ending.outcome.exception(), RunCancelled):
            return Cancelled(message=str(cancellation))
        return ending.outcome.result()

    return recorded


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """The state that the flow ends in has the message of these. Their tracebacks would only bury it."""
    return not (record.exc_info and isinstance(record.exc_info[1], BadInput | NightFailed))
