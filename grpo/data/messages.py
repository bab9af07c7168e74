"""Conversations, from the forms that data sets store them in to the one that chat templates take."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from grpo.data.images.references import MARK, PART_TYPES
from grpo.data.problems import Messages, Row

_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:|\[\s*\{\s*"from"\s*:\s*"(human|system)"\s*,""")
_SHAREGPT_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}


def parsed(key: str | None, prompt: Any) -> Any:
    """Decodes a list of messages that is stored as JSON text, as in a CSV cell."""
    if not (isinstance(prompt, str) and _AS_TEXT.match(prompt)):
        return prompt
    try:
        return json.loads(prompt)
    except (ValueError, RecursionError):
        raise ValueError(f"`{key}` is a list of messages written as text, and that text is no JSON.") from None


def as_messages(key: str, value: Any) -> Messages:
    with suppress(TypeError, KeyError, AttributeError):
        messages = [_message(message) for message in value]
        if messages and all(isinstance(message["role"], str) for message in messages):
            return messages
    raise ValueError(f"`{key}` must be text, or a list of messages that each have a `role` and a `content` text.")


def image_parts(prompt: str | Messages) -> list[Row]:
    contents = [] if isinstance(prompt, str) else [message.get("content") or "" for message in prompt]
    return [
        part for parts in contents if not isinstance(parts, str) for part in parts if part.get("type") in PART_TYPES
    ]


def _message(message: Row) -> Row:
    if "role" not in message:
        return _from_sharegpt(message["from"].lower(), message["value"] + "") | (
            {"weight": 0} if message.get("weight") == 0 else {}
        )
    if isinstance(message.get("content"), str):
        return message
    parts = message.get("content") or [] if message.get("tool_calls") else message["content"]  # A call needs no text.
    return message | {"content": "".join(MARK if part.get("type") in PART_TYPES else part["text"] for part in parts)}


def _from_sharegpt(speaker: str, text: str) -> Row:
    if speaker == "function_call":
        with suppress(ValueError):
            calls = calls if isinstance(calls := json.loads(text), list) else [calls]
            return {
                "role": "assistant",
                "content": "",
                "tool_calls": [{"type": "function", "function": c} for c in calls],
            }
        raise ValueError("it has a `function_call` whose value is no JSON.")
    if speaker not in _SHAREGPT_ROLES:
        raise ValueError(f"it has a message from `{speaker}`. Use `system`, `human`, `gpt` or `observation`.")
    return {"role": _SHAREGPT_ROLES[speaker], "content": text}


def with_plain_calls(messages: Messages) -> Messages:
    """With the arguments of each tool call as an object without nulls."""
    return _with_calls(messages, _as_object)


def with_calls_as_text(messages: Messages) -> Messages:
    return _with_calls(
        messages, lambda given: given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    )


def _with_calls(messages: Messages, change: Callable[[Any], Any]) -> Messages:
    def changed(call: Any) -> Any:
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return call | {"function": changed(call["function"])}
        return (
            call | {"arguments": change(call["arguments"])} if isinstance(call, dict) and "arguments" in call else call
        )

    return [
        message | {"tool_calls": [*map(changed, calls)]}
        if isinstance(calls := message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def _as_object(arguments: Any) -> Any:
    """OpenAI's format has the arguments as JSON text, and Parquet gives each call the keys of all the others."""
    with suppress(ValueError):  # Arguments that are not valid JSON are kept as they are.
        if isinstance(found := json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
            return _without_nulls(found)
    return arguments


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
