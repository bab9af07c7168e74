"""Reads a chat completion request in OpenAI's format, and keeps what decides the reply."""

import json
from dataclasses import dataclass
from typing import Any

from grpo.data.messages import with_plain_calls
from grpo.data.problems import Messages

CONTEXT_TOO_LONG, TOO_MANY_TURNS = "context_length_exceeded", "turn_limit_exceeded"
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_READ = {"messages", "tools", "stop", "max_tokens", "max_completion_tokens", "stream", "stream_options"}
# These are for the provider's own books, and change no reply.
_PASSED_OVER = {"model", "user", "metadata", "store", "service_tier", "safety_identifier"}
_PASSED_OVER |= {"prompt_cache_key", "prompt_cache_retention"}
# An agent that asks for another value relies on the form of the reply, so overruling it would only break it later.
_ACCEPTED_VALUES: dict[str, list[Any]] = {
    "n": [1],
    "logprobs": [False],
    "tool_choice": ["auto", "none"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "functions": [[]],
}
_MOST_STOPS = 64


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages
    tools: dict[str, dict[str, Any]]
    """Each one's schema, by its name."""
    stop: list[str]
    max_tokens: int | None
    wishes: dict[str, Any]
    """Its other settings, such as `temperature`. The recipe decides those."""


def read_request(body: Any) -> ChatRequest:
    """Raises `Refusal`."""
    if not isinstance(body, dict):
        raise Refusal("The request must be a JSON object.")
    given = {key: value for key, value in body.items() if value is not None}
    for key, values in _ACCEPTED_VALUES.items():
        if given.get(key, values[0]) not in values:
            allowed = " or ".join(map(json.dumps, values))
            raise Refusal(f"In training, `{key}` can only be {allowed}.", key, "unsupported_value")
    stop = [given["stop"]] if isinstance(given.get("stop"), str) else given.get("stop", [])
    if not (isinstance(stop, list) and len(stop) <= _MOST_STOPS and all(isinstance(one, str) for one in stop)):
        raise Refusal(f"`stop` must be a text, or a list of up to {_MOST_STOPS}.", "stop")
    most = given.get("max_completion_tokens", given.get("max_tokens"))
    if most is not None and (type(most) is not int or most < 1):
        raise Refusal("`max_tokens` must be a whole number of 1 or more.", "max_tokens")
    tools = {} if given.get("tool_choice") == "none" else _tools(given.get("tools", []))
    wishes = {key: given[key] for key in sorted(given.keys() - _READ - _PASSED_OVER - _ACCEPTED_VALUES.keys())}
    return ChatRequest(read_messages(given.get("messages")), tools, [*filter(None, stop)], most, wishes)


def read_messages(given: Any) -> Messages:
    """In the form that chat templates take."""
    messages: Messages = []
    names: dict[str, str] = {}
    for at, message in enumerate(given if isinstance(given, list) and given else [{}]):
        try:
            messages.append(_message(message, names))
        except (TypeError, KeyError, AttributeError):
            raise Refusal(
                f"`messages[{at}]` needs a role of {', '.join(_ROLES)}, and content that is only text. "
                "A tool's result also needs the `tool_call_id` of an earlier call.",
                "messages",
            ) from None
    return with_plain_calls(messages)


def _message(given: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """`names` has the tool of each call so far, by its id."""
    content = given.get("content") or ""
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    # A tokenizer cannot take a lone surrogate.
    message: dict[str, Any] = {"role": _ROLES[given["role"]], "content": text.encode(errors="replace").decode()}
    if message["role"] == "tool":
        return message | {"name": names[given["tool_call_id"]], "tool_call_id": given["tool_call_id"]}
    for call in given.get("tool_calls") or ():
        function = {"name": call["function"]["name"] + "", "arguments": call["function"]["arguments"]}
        message.setdefault("tool_calls", []).append({"type": "function", "id": call["id"], "function": function})
        names[call["id"]] = function["name"]
    return message | {key: given[key] + "" for key in ("name", "reasoning_content") if given.get(key)}


def _tools(given: Any) -> dict[str, dict[str, Any]]:
    try:
        functions = [tool["function"] for tool in given]
        return {one["name"] + "": {key: value for key, value in one.items() if key != "strict"} for one in functions}
    except (TypeError, KeyError, AttributeError):
        raise Refusal("Each of `tools` must be a `function` with a `name`.", "tools") from None
