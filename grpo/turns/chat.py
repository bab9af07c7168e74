"""Tool calls and turns by the model's chat template. What the model has sampled is never rendered again."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from grpo.data.problems import Messages
from grpo.errors import BadInput
from grpo.rewards.reasoning import split_reply
from grpo.turns.calls import FORMATS, Reader, Schemas
from grpo.turns.exchange import ToolCall

Render = Callable[[Messages, list[dict[str, Any]] | None], str]
"""From messages and tools to text that ends where the model's reply begins."""

CALL_ID = "call00001"  # Mistral's templates insist on nine characters.
_SAID, _SEEN = "what_was_said", "what_was_seen"
_OPENING = {"role": "user", "content": "Hello."}
_TRIED_CALL = ToolCall(_SAID, {"text": "a b", "count": 2})
_INSTRUCTIONS = "You can call these tools:\n{tools}\nTo call one, write {call} and stop. Its result follows."
_DEEPSEEK_CALLS = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
_HERMES_CALL = '<tool_call>{"name": "NAME", "arguments": {...}}</tool_call>'


class Chat:
    def __init__(
        self,
        render: Render,
        schemas: Schemas,
        stops: Collection[str],
        readers: Mapping[str, Reader] = FORMATS,
        tokens: Collection[str] = (),
    ) -> None:
        """`tokens` are those that were added to the vocabulary."""
        self._render, self.schemas, self._stops, self._readers = render, schemas, stops, readers
        self.has_tools = bool(schemas)
        self._tools = [{"type": "function", "function": schema} for schema in schemas.values()] or None
        opening = self._opening() if schemas else ""
        self.lists_tools = bool(schemas) and all(name in opening for name in schemas)
        found, call, self._calling = None, "", _with_calls
        for self._calling in (_with_calls, _with_two_calls_alone) if schemas else ():
            found, call = self._format_of_template()
            if found:
                break
        # DeepSeek's templates write calls, and leave it to the prompt to list the tools. Models that were distilled
        # from it have those templates too, but not the tokens.
        is_taught = self.lists_tools or (found == "DeepSeek" and _DEEPSEEK_CALLS in tokens)
        self.native_format = found if is_taught else None
        """None if the template knows no tools. The format is then Hermes."""
        self._example = _deepseek_example(call) if self.native_format else _HERMES_CALL
        self.is_unreadable = self.lists_tools and not found and "<tool_call>" not in opening
        """The template teaches the model a format that none of the readers takes."""

    def render(self, messages: Messages, render: Render | None = None) -> str:
        render = render or self._render
        if (self.native_format and self.lists_tools) or not self.schemas:
            return render(messages, self._tools)
        first, *rest = messages if self.native_format else in_plain_turns(messages)
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, self.schemas.values())), call=self._example)
        parts = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
        return render([first | {"content": "\n\n".join(parts)}, *rest], None)

    def calls_in(self, reply: str, begins_in_reasoning: bool = False) -> list[ToolCall]:
        """The tool calls in a reply, except those inside its reasoning."""
        # gpt-oss names the tool in the header of a message, which the final part of a reply leaves out.
        spoken = reply if self.native_format == "gpt-oss" else split_reply(reply, begins_in_reasoning).final
        return (self._readers[self.native_format] if self.native_format else FORMATS["Hermes"])(spoken, self.schemas)

    def between_replies(self, observations: Messages) -> str:
        """The text between two replies: the end-of-turn token if any, the observations, and the next turn's header."""
        is_call = self.native_format and observations[0]["role"] == "tool"
        reply = assistant_message(_SAID, [])
        if is_call:  # Gemma's template finds the name for a result by its call's id.
            results = [
                one | {"tool_call_id": _call_id(at)} for at, one in enumerate(observations) if one["role"] == "tool"
            ]
            reply = self._calling([ToolCall(result["name"], {"text": _SAID}) for result in results])
            observations = results + observations[len(results) :]
        try:
            marked = self.render([_OPENING, reply, *(message | {"content": _SEEN} for message in observations)])
            end = self._end_of_call(marked) if is_call else _first_after_reply(marked, self._stops)
            return self.render([_OPENING, reply, *observations])[end or marked.index(_SAID) + len(_SAID) :]
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadInput(f"The model's chat template cannot write a second turn: {error}") from None

    def _end_of_call(self, marked: str) -> int | None:
        """Where a tool call ends. Also looks for the end-of-turn token, which may be no stop token of a base model."""
        plain = self._render([_OPENING, assistant_message(_SAID, []), _OPENING], None)
        closing = re.match(r"\s*([^\s>]+>)", plain.partition(_SAID)[2])
        return _first_after_reply(marked, [*self._stops, *(closing.groups() if closing else ())])

    def _opening(self) -> str:
        """What the template adds to a prompt when it is given the tools."""
        try:
            listed = self._render([_OPENING], self._tools)
            return "" if listed == self._render([_OPENING], None) else listed
        except Exception:  # As above.
            return ""

    def _format_of_template(self) -> tuple[str | None, str]:
        """Renders a call, and sees which reader gets it back. Also returns that call as it is written."""
        called = [_OPENING, self._calling([_TRIED_CALL]), tool_message(_SAID, _SEEN)]
        try:
            whole = self._render(called, self._tools)
            end = self._end_of_call(whole)
        except Exception:  # As above.
            return None, ""
        text = whole[:end].rpartition(_OPENING["content"])[2] if end else ""
        forms = (text, text[max(text.find("{"), 0) :])  # With and without the header of the turn.
        found = (name for form in forms for name, read in self._readers.items() if read(form, {})[:1] == [_TRIED_CALL])
        return next(found, None), text


def _deepseek_example(written: str) -> str:
    start = written.find(_DEEPSEEK_CALLS)
    first = "".join(written[start:].partition("<\uff5ctool\u2581call\u2581end\uff5c>")[:2])
    return first.replace(_SAID, "NAME") + _DEEPSEEK_CALLS.replace("begin", "end")


def _call_id(at: int) -> str:
    return f"call{at + 1:05d}"


def _with_calls(calls: list[ToolCall]) -> dict[str, Any]:
    message = assistant_message("", calls)
    return message | {"tool_calls": [call | {"id": _call_id(at)} for at, call in enumerate(message["tool_calls"])]}


def _with_two_calls_alone(calls: list[ToolCall]) -> dict[str, Any]:
    """DeepSeek-V3's template writes calls only if there is no content, and ends the turn only after a second one."""
    return _with_calls(calls[:1] * 2) | {"content": None}


def _first_after_reply(marked: str, marks: Collection[str]) -> int | None:
    start, end = marked.index(_SAID), marked.index(_SEEN)
    return min((at for mark in marks if (at := marked.find(mark, start, end)) >= 0), default=None)


def assistant_message(text: str, calls: list[ToolCall]) -> dict[str, Any]:
    listed = [
        {"type": "function", "id": CALL_ID, "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
        if not call.flaw
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": listed} if listed else {})


def tool_message(name: str, text: str) -> dict[str, Any]:
    return {"role": "tool", "name": name, "tool_call_id": CALL_ID, "content": text}


def in_plain_turns(messages: Messages) -> Messages:
    """A call becomes part of the assistant's text, and the results that follow it one message of the user's."""
    plain: Messages = []
    for before, message in zip([{}, *messages], messages, strict=False):
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        written = [
            f"<tool_call>{_json({key: call.get(key) for key in ('name', 'arguments')})}</tool_call>" for call in calls
        ]
        if message["role"] != "tool":
            plain.append({"role": message["role"], "content": message["content"] + "\n".join(written)})
            continue
        earlier = plain.pop()["content"] + "\n" if before.get("role") == "tool" else ""
        plain.append({"role": "user", "content": f"{earlier}<tool_response>{message['content']}</tool_response>"})
    return plain


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
