"""Points OpenAI's clients at an episode's endpoint: the one that the agent is given, and any that it makes itself."""

import asyncio
import gc
import os
import sys
from contextlib import suppress
from typing import Any

import openai

from grpo.turns.agents.endpoint import Endpoint
from grpo.turns.agents.responses import MODEL

# Nothing can listen on port 0.
_NOWHERE, _NO_KEY = "http://127.0.0.1:0/v1", "no-episode-yet"


def before_the_import() -> None:
    """A client that is made at import must not get the user's real key, nor the SDK upload its traces."""
    _set_variables(_NOWHERE, _NO_KEY)
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")


class Clients:
    def __init__(self) -> None:
        """Once the agent is imported. Each episode's process gets a copy, which is faster than making clients."""
        self.of_async = openai.AsyncOpenAI(api_key=_NO_KEY, base_url=_NOWHERE)
        self.of_plain = openai.OpenAI(api_key=_NO_KEY, base_url=_NOWHERE)
        self._all = [
            one for one in _instances(openai.OpenAI | openai.AsyncOpenAI) if str(one.base_url).startswith(_NOWHERE)
        ]
        if hasattr(sdk := sys.modules.get("agents"), "set_default_openai_api"):
            self._set_up_agents_sdk(sdk)
        self._load_libraries()

    def point_at(self, endpoint: Endpoint) -> None:
        _set_variables(endpoint.url, endpoint.key)
        for client in self._all:
            client.base_url, client.api_key, client.timeout = endpoint.url, endpoint.key, None

    def _set_up_agents_sdk(self, sdk: Any) -> None:
        """It would use the Responses API, with a client of its own that does not wait long enough."""
        sdk.set_default_openai_api("chat_completions")
        for provider in _instances(sdk.OpenAIProvider):  # Each has copied the default as it was made.
            provider._use_responses = False
        if sdk.models._openai_shared.get_default_openai_client() is None:
            sdk.set_default_openai_client(self.of_async, use_for_tracing=False)

    def _load_libraries(self) -> None:
        """A client's first request imports much, and detours through a thread, which would shuffle parallel ones."""
        loop, messages = asyncio.new_event_loop(), list[Any]([{"role": "user", "content": ""}])
        for client in (one for one in self._all if isinstance(one, openai.AsyncOpenAI)):
            retries, client.max_retries = client.max_retries, 0
            with suppress(openai.APIError):
                loop.run_until_complete(client.chat.completions.create(model=MODEL, messages=messages))
            client.max_retries = retries
        loop.run_until_complete(loop.shutdown_default_executor())
        loop.close()
        gc.freeze()  # A collection would write to every page, and so copy it for each episode.


def _instances(kind: Any) -> list[Any]:
    return [one for one in gc.get_objects() if issubclass(type(one), kind)]


def _set_variables(url: str, key: str) -> None:
    os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_BASE=url, OPENAI_API_KEY=key)
