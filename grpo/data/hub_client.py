"""Time limits for the Hugging Face Hub or a mirror of it, and what its failures mean."""

import errno
import re
import socket
from collections.abc import Iterator

import httpx
from huggingface_hub import get_session
from huggingface_hub.errors import (
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

SILENCE_SECONDS = 600.0
_PASSING_STATUSES = (408, 409, 412, 429)
# Xet, the Hub's storage, has a client in Rust. It raises plain ConnectionErrors and RuntimeErrors.
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)")
# Messages from Xet, from a truncated download, and from the shared client after another thread lost its connection.
_BROKEN_TRANSFER = re.compile(r"Network error|Request error|CAS Client Error|Consistency check failed|has been closed")

HUB_ERRORS = (OSError, ValueError, RuntimeError, httpx.HTTPError)


def reason_for(error: BaseException) -> str:
    return f"the Hub answered {answer}." if (answer := answer_in(error)) else _first_line(_root(error))


def answer_in(error: BaseException) -> str | None:
    """The status and reason, such as `403 Forbidden`, if the error comes from an answer of the Hub or of Xet."""
    for cause in _causes(error):
        if isinstance(cause, HfHubHTTPError | httpx.HTTPStatusError):
            reason = getattr(cause, "server_message", None) or cause.response.reason_phrase
            return f"{cause.response.status_code} {reason}".partition("\n")[0].rstrip(". ")
        if found := _XET_STATUS.search(str(cause)):
            return f"{found[1]} {found[2]}"
    return None


def is_passing(error: BaseException) -> bool:
    """Whether the same request may well succeed later."""
    if status := status_of(error):
        return status in _PASSING_STATUSES or (status >= 500 and status != 501)
    broken = httpx.TimeoutException | httpx.NetworkError | httpx.RemoteProtocolError
    return any(isinstance(cause, broken) or _BROKEN_TRANSFER.search(str(cause)) for cause in _causes(error))


def limit_hub_waits() -> None:
    """huggingface_hub waits without a limit for most answers, and a stalled connection would hold a run for ever."""
    hooks = get_session().event_hooks["request"]
    if _fill_in_limits not in hooks:
        hooks.append(_fill_in_limits)


def _fill_in_limits(request: httpx.Request) -> None:
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: given.get(phase) or SILENCE_SECONDS for phase in ("connect", "read", "write", "pool")
    }


def status_of(error: BaseException) -> int | None:
    return int(answer[:3]) if (answer := answer_in(error)) else None


def is_absent(error: BaseException) -> bool:
    """A mirror on an object store answers 403 for a file that it lacks."""
    of_the_file = not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError)
    return (
        of_the_file and isinstance(error, HfHubHTTPError | LocalEntryNotFoundError) and status_of(error) in (403, 404)
    )


def is_unreachable(error: BaseException) -> bool:
    kinds = OfflineModeIsEnabled | httpx.ConnectError | httpx.ConnectTimeout
    return any(isinstance(cause, kinds) for cause in _causes(error))


def lacks_network(error: BaseException) -> bool:
    return isinstance(root := _root(error), socket.gaierror) or getattr(root, "errno", None) == errno.ENETUNREACH


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    while cause:
        yield cause
        # httpcore keeps the system's error as an argument.
        cause = cause.__cause__ or next((part for part in cause.args if isinstance(part, BaseException)), None)


def _root(error: BaseException) -> BaseException:
    return list(_causes(error))[-1]


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
