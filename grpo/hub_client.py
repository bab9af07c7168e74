"""huggingface_hub waits without a limit for most answers, and a stalled connection would hold a run for ever."""

import httpx
from huggingface_hub import get_session

SILENCE_SECONDS = 600.0


def limit_hub_waits() -> None:
    hooks = get_session().event_hooks["request"]
    if _fill_in_limits not in hooks:
        hooks.append(_fill_in_limits)


def _fill_in_limits(request: httpx.Request) -> None:
    given = request.extensions.get("timeout", {})
    request.extensions["timeout"] = {
        phase: given.get(phase) or SILENCE_SECONDS for phase in ("connect", "read", "write", "pool")
    }
