"""Reads tool calls from a reply, in the formats that chat templates teach."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from grpo.turns.exchange import ToolCall

Schemas = Mapping[str, dict[str, Any]]
"""Each tool's JSON schema, by its name."""
Reader = Callable[[str, Schemas], list[ToolCall]]

_MAX_NESTING = 50
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks into strings.


def _tagged_json(reply: str, schemas: Schemas) -> list[ToolCall]:
    return [_from_json(body) for body in _between(reply, "<tool_call>", "</tool_call>")]


def _tagged_xml(reply: str, schemas: Schemas) -> list[ToolCall]:
    calls = []
    for body in _between(reply, "<tool_call>", "</tool_call>"):
        if not (head := re.match(r"\s*<function=([^>\n]+)>", body)):
            calls.append(ToolCall("", {}, "it does not start with <function=NAME>"))
            continue
        kinds = schemas.get(head[1], {}).get("parameters", {}).get("properties", {})
        fields = (
            field.partition(">")
            for field in _between(body.rpartition("</function>")[0] or body, "<parameter=", "</parameter>")
        )
        calls.append(ToolCall(head[1], {name: _typed(text, kinds.get(name, {})) for name, _, text in fields}))
    return calls


def _bare_json(reply: str, schemas: Schemas) -> list[ToolCall]:
    text = reply.strip().removeprefix("<|python_tag|>")
    return [_from_json(text)] if re.match(r'\s*\{\s*"(name|type)"\s*:', text) and '"parameters"' in text else []


def _marked(reply: str, schemas: Schemas) -> list[ToolCall]:
    pieces = (piece.partition("[ARGS]") for piece in reply.split("[TOOL_CALLS]")[1:])
    return [
        _from_object({"name": name.partition("[CALL_ID]")[0].strip(), "arguments": text}) for name, _, text in pieces
    ]


FORMATS: dict[str, Reader] = {
    "Hermes": _tagged_json,
    "Qwen XML": _tagged_xml,
    "Mistral": _marked,
    "Llama": _bare_json,
}


def _between(text: str, opening: str, closing: str) -> list[str]:
    return [rest.partition(closing)[0] for rest in text.split(opening)[1:]]


def _from_json(text: str) -> ToolCall:
    try:
        return _from_object(_parsed(text))
    except ValueError as error:
        return ToolCall("", {}, str(error))


def _from_object(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall("", {}, 'it is no JSON object with a "name"')
    arguments = call.get("arguments", call.get("parameters"))
    try:
        arguments = _parsed(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
    except ValueError as error:
        return ToolCall(call["name"], {}, str(error))
    if not isinstance(arguments, dict):
        return ToolCall(call["name"], {}, "its arguments are no JSON object")
    return ToolCall(call["name"], arguments)


def _typed(text: str, schema: dict[str, Any]) -> Any:
    text = text.removeprefix("\n").removesuffix("\n")
    if "string" in (option.get("type") for option in (schema, *schema.get("anyOf", ()))):
        return text
    try:
        return _parsed(text)
    except ValueError:
        return text


def _parsed(text: str) -> Any:
    try:
        value = _JSON.decode(text.strip())
        is_deep = _depth(value) > _MAX_NESTING
    except RecursionError:
        is_deep = True
    except ValueError as error:
        raise ValueError(f"it is no valid JSON: {error}") from None
    if is_deep:
        raise ValueError(f"it nests deeper than {_MAX_NESTING} levels")
    return value


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
