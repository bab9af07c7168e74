"""Keeps a request to stop from being lost behind an error that it causes."""

from prefect.exceptions import TerminationSignal


def raise_any_signal_behind(error: BaseException | None) -> None:
    """A signal can interrupt any line, and the clean-up that follows may then fail in its place."""
    while error := error and error.__context__:
        if isinstance(error, KeyboardInterrupt | TerminationSignal):
            raise error from None
