"""The tools of an MCP server, through the official SDK. Each episode has a connection of its own."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from mcp import Client

from grpo.config.user_code import without_secrets
from grpo.errors import BadInput, EnvironmentFailed

_START_SECONDS = 300
_MOST_TOOLS = 1000


class ToolError(Exception):
    """The server has answered that the call failed."""


class _Connection:
    """It is opened for the first call, and ends with the episode's process."""

    def __init__(self, name: str, new_client: Callable[[], Client]) -> None:
        self._name, self._new_client = name, new_client
        self._task: asyncio.Task[None] | None = None

    async def opened(self) -> Client:
        if self._task is None:
            self._ready = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._hold())
        client: Client = await asyncio.shield(self._ready)
        return client

    async def _hold(self) -> None:
        """The SDK needs the task that has entered a client to stay in it."""
        try:
            async with self._new_client() as client:
                self._ready.set_result(client)
                await asyncio.Event().wait()
        except Exception as error:
            if not self._ready.done():  # That is no fault of the model's, to be shown to it.
                self._ready.set_exception(EnvironmentFailed(_unreachable(self._name, error)))


class McpTool:
    def __init__(self, connection: _Connection, listed: Any) -> None:
        self._connection, self._name = connection, listed.name
        self.schema: dict[str, Any] = {
            "name": listed.name,
            "description": listed.description or "",
            "parameters": listed.input_schema,
        }

    async def __call__(self, arguments: dict[str, Any]) -> str:
        result = await (await self._connection.opened()).call_tool(self._name, arguments)
        parts: list[Any] = [getattr(part, "resource", part) for part in result.content]
        if other := next((part for part in parts if not hasattr(part, "text")), None):
            raise EnvironmentFailed(f"the tool `{self._name}` returned {type(other).__name__}, and not text.")
        text = "\n".join(part.text for part in parts)
        if result.is_error:
            raise ToolError(text)
        return json.dumps(result.structured_content) if result.structured_content and not parts else text


def tools_of(name: str, given: Any) -> list[McpTool]:
    """`given` is a client, or a function that makes one. A client and a transport can each be opened only once."""
    if not (callable(given) or (isinstance(given, Client) and not hasattr(given.server, "__aenter__"))):
        raise BadInput(f"`{name}` must be an `mcp.Client` for a command or a URL, or a function `-> Client`.")
    new_client: Callable[[], Client] = given if callable(given) else partial(replace, given)

    async def listed() -> list[Any]:
        async with asyncio.timeout(_START_SECONDS), new_client() as opened:
            tools = [*(page := await opened.list_tools()).tools]
            while page.next_cursor and len(tools) <= _MOST_TOOLS:
                tools += (page := await opened.list_tools(cursor=page.next_cursor)).tools
            return tools

    try:
        found = asyncio.run(listed())
    except Exception as error:
        raise BadInput(_unreachable(name, error)) from None
    if not 0 < len(found) <= _MOST_TOOLS:
        raise BadInput(f"The MCP server `{name}` must have from 1 to {_MOST_TOOLS:,} tools.")
    connection = _Connection(name, new_client)
    return [McpTool(connection, tool) for tool in found]


def _unreachable(name: str, error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return without_secrets(f"The MCP server `{name}` cannot be reached: {type(error).__name__}: {error}")
