"""Reads tool calls from a reply, in the formats that chat templates teach."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from grpo.turns.exchange import ToolCall

Schemas = Mapping[str, dict[str, Any]]
"""Each tool's JSON schema, by its name."""
Reader = Callable[[str, Schemas], list[ToolCall]]

_MAX_NESTING = 50
_CUT_OFF = ToolCall("", {}, "it ends in the middle of its arguments")
_DEEPSEEK, _DSML = "<\uff5ctool\u2581{}\uff5c>", "\uff5cDSML\uff5c"
_JSON = json.JSONDecoder(strict=False)  # Models write line breaks into strings.


def _tagged_json(reply: str, schemas: Schemas) -> list[ToolCall]:
    return [_from_json(body) for body in _between(reply, "<tool_call>", "</tool_call>")]


def _tagged_xml(reply: str, schemas: Schemas) -> list[ToolCall]:
    calls = []
    for body in _between(reply, "<tool_call>", "</tool_call>"):
        if not (head := re.match(r"\s*<function=([^>\n]+)>", body)):
            calls.append(ToolCall("", {}, "it does not start with <function=NAME>"))
            continue
        kinds = _parameters(schemas, head[1])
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


def _marked_list(reply: str, schemas: Schemas) -> list[ToolCall]:
    _, mark, text = reply.partition("[TOOL_CALLS]")
    try:
        calls = _parsed(text) if mark else []
    except ValueError as error:
        return [ToolCall("", {}, str(error))]
    return [*map(_from_object, calls if isinstance(calls, list) else [calls])]


def _deepseek(reply: str, schemas: Schemas) -> list[ToolCall]:
    """V3 and R1 put the name and fenced JSON after the separator. V3.1 puts the name before it."""
    calls = []
    for body in _between(reply, _DEEPSEEK.format("call\u2581begin"), _DEEPSEEK.format("call\u2581end")):
        name, _, text = body.partition(_DEEPSEEK.format("sep"))
        if name == "function" and "\n```json" in text:
            name, _, text = text.rstrip().removesuffix("```").partition("\n```json")
        calls.append(_from_object({"name": name.strip(), "arguments": text}))
    return calls


def _dsml(reply: str, schemas: Schemas) -> list[ToolCall]:
    calls = []
    for body in re.split(rf'<{_DSML} ?invoke name="', reply)[1:]:
        arguments = {}
        for field in re.split(rf'<{_DSML} ?parameter name="', body)[1:]:
            header, _, text = field.partition(f"</{_DSML}")[0].partition(">")
            arguments[header.partition('"')[0]] = text if 'string="true"' in header else _typed(text, {})
        is_closed = re.search(rf"</{_DSML} ?invoke>", body)
        calls.append(ToolCall(body.partition('"')[0], arguments) if is_closed else _CUT_OFF)
    return calls


def _glm(reply: str, schemas: Schemas) -> list[ToolCall]:
    calls = []
    for body in _between(reply, "<tool_call>", "</tool_call>"):
        name, *fields = body.split("<arg_key>")
        kinds, arguments = _parameters(schemas, name.strip()), {}
        for key, _, rest in (field.partition("</arg_key>") for field in fields):
            text = rest.partition("<arg_value>")[2].partition("</arg_value>")[0]
            arguments[key.strip()] = text if _is_text(kinds.get(key.strip(), {})) else _typed(text, {})
        calls.append(
            ToolCall(name.strip(), arguments) if all("</arg_value>" in field for field in fields) else _CUT_OFF
        )
    return calls


def _gemma(reply: str, schemas: Schemas) -> list[ToolCall]:
    """Its arguments are JSON, but with bare keys, and with a token of its own around text that is not escaped."""
    calls = []
    for body in _between(reply, "<|tool_call>", "<tool_call|>"):
        name, brace, rest = body.removeprefix("call:").partition("{")
        pieces = (brace + rest).split('<|"|>')
        pieces[::2] = [re.sub(r'([{,])\s*+([^\s"{}\[\],:][^"{}\[\],:]*+):', r'\1"\2":', bare) for bare in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        calls.append(_from_object({"name": name.strip(), "arguments": "".join(pieces)}))
    return calls


def _harmony(reply: str, schemas: Schemas) -> list[ToolCall]:
    """A call is a message to a function. That may be named before the channel or after it."""
    header, mark, text = reply.rpartition("<|start|>")[2].partition("<|message|>")
    named = re.search(r"to=(?:functions\.)?([^\s<]+)", header) if mark else None
    return [_from_object({"name": named[1], "arguments": text})] if named else []


def _python(opening: str, closing: str, reply: str, schemas: Schemas) -> list[ToolCall]:
    """Calls in Python's syntax, one a line or in a list. Nothing is run."""
    calls: list[ToolCall] = []
    for body in _between(reply, opening, closing):
        try:
            for line in ast.parse(body.strip()).body:
                value: Any = line.value if isinstance(line, ast.Expr) else line
                calls += map(_python_call, value.elts if isinstance(value, ast.List) else [value])
        except (SyntaxError, ValueError, TypeError, ArithmeticError, RecursionError, MemoryError):
            calls.append(ToolCall("", {}, "it is no call with named arguments that are plain values"))
    return calls


def _python_call(call: ast.AST) -> ToolCall:
    if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError
    arguments = {str(keyword.arg): ast.literal_eval(_JsonNames().visit(keyword.value)) for keyword in call.keywords}
    return _from_object({"name": ast.unparse(call.func), "arguments": json.dumps(arguments)})


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def parsed_by(parse_response: Callable[..., Any], reply: str, schemas: Schemas) -> list[ToolCall]:
    """For a tokenizer that brings its own grammar of replies."""
    tools = [{"type": "function", "function": schema} for schema in schemas.values()]
    try:
        calls = parse_response(reply, prefix="", tools=tools).get("tool_calls") or ()
        return [_from_object(call.get("function", call)) for call in calls]
    except Exception as error:  # transformers has no one class for text that it cannot read.
        return [ToolCall("", {}, f"it cannot be read: {error}"[:200])]


FORMATS: dict[str, Reader] = {
    "Hermes": _tagged_json,
    "Qwen XML": _tagged_xml,
    "Mistral": _marked,
    "Llama": _bare_json,
    "Mistral list": _marked_list,
    "DeepSeek": _deepseek,
    "DeepSeek DSML": _dsml,
    "GLM": _glm,
    "Gemma": _gemma,
    "gpt-oss": _harmony,
    "OLMo": partial(_python, "<function_calls>", "</function_calls>"),
    "LFM": partial(_python, "<|tool_call_start|>", "<|tool_call_end|>"),
}


def _parameters(schemas: Schemas, tool: str) -> dict[str, Any]:
    return dict(schemas.get(tool, {}).get("parameters", {}).get("properties", {}))


def _is_text(schema: dict[str, Any]) -> bool:
    return "string" in (option.get("type") for option in (schema, *schema.get("anyOf", ())))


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
    if _is_text(schema):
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
