"""huggingface_hub waits without a limit for most answers, and a stalled connection would hold a run for ever."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx
from huggingface_hub import get_session

from grpo.errors import BadInput

SILENCE_SECONDS = 600.0


@contextmanager
def downloading(failure: str) -> Iterator[None]:
    """A download that fails is bad input: `failure`, and then the first line of the cause."""
    limit_hub_waits()
    try:
        yield
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise BadInput(f"{failure}: {str(error).strip().splitlines()[0]}") from None


def limit_hub_waits() -> None:
    hooks = get_session().event_hooks["request"]
    if _fill_in_limits not in hooks:
        hooks.append(_fill_in_limits)


def _fill_in_limits(request: httpx.Request) -> None:
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: given.get(phase) or SILENCE_SECONDS for phase in ("connect", "read", "write", "pool")
    }
