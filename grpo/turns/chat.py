"""Tool calls and turns by the model's chat template. What the model has sampled is never rendered again."""

import json
import re
from collections.abc import Callable, Collection
from typing import Any

from grpo.data.problems import Messages
from grpo.errors import BadInput
from grpo.rewards.reasoning import split_reply
from grpo.turns.calls import FORMATS, Schemas
from grpo.turns.exchange import ToolCall

Render = Callable[[Messages, list[dict[str, Any]] | None], str]
"""From messages and tools to text that ends where the model's reply begins."""

CALL_ID = "call00001"  # Mistral's templates insist on nine characters.
_SAID, _SEEN = "what_was_said", "what_was_seen"
_OPENING = {"role": "user", "content": "Hello."}
_TRIED_CALL = ToolCall(_SAID, {"text": "a b", "count": 2})
_INSTRUCTIONS = """You can call these tools:
{tools}
To call one, write <tool_call>{{"name": "NAME", "arguments": {{...}}}}</tool_call> and stop. Its result follows."""


class Chat:
    def __init__(self, render: Render, schemas: Schemas, stops: Collection[str]) -> None:
        self._render, self._schemas, self._stops = render, schemas, stops
        self.has_tools = bool(schemas)
        self._tools = [{"type": "function", "function": schema} for schema in schemas.values()] or None
        self.native_format = self._format_of_template() if schemas else None
        """None if the template knows no tools. The prompt then explains them, and the format is Hermes."""

    def render(self, messages: Messages) -> str:
        if self.native_format or not self._schemas:
            return self._render(messages, self._tools)
        first, *rest = _in_plain_turns(messages)
        instructions = _INSTRUCTIONS.format(tools="\n".join(map(_json, self._schemas.values())))
        parts = (first["content"], instructions) if first["role"] == "system" else (instructions, first["content"])
        return self._render([first | {"content": "\n\n".join(parts)}, *rest], None)

    def calls_in(self, reply: str, begins_in_reasoning: bool = False) -> list[ToolCall]:
        """The tool calls in a reply, except those inside its reasoning."""
        spoken = split_reply(reply, begins_in_reasoning).final
        return FORMATS[self.native_format or "Hermes"](spoken, self._schemas)

    def between_replies(self, observations: Messages) -> str:
        """The text between two replies: the end-of-turn token if any, the observations, and the next turn's header."""
        is_call = self.native_format and observations[0]["role"] == "tool"
        called = [ToolCall(observations[0]["name"], {"text": _SAID})] if is_call else []
        reply = assistant_message("" if is_call else _SAID, called)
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

    def _format_of_template(self) -> str | None:
        """Detects the template's tool-call format, by rendering a call and seeing which parser reads it back."""
        called = [_OPENING, assistant_message("", [_TRIED_CALL]), tool_message(_SAID, _SEEN)]
        try:
            opening, whole = self._render(called[:1], self._tools), self._render(called, self._tools)
            end = self._end_of_call(whole)
        except Exception:  # As above.
            return None
        if end is None or not all(name in opening for name in self._schemas):
            return None
        text = whole[:end].rpartition(_OPENING["content"])[2]
        forms = (text, text[max(text.find("{"), 0) :])  # With and without the header of the turn.
        return next((n for form in forms for n, read in FORMATS.items() if read(form, {}) == [_TRIED_CALL]), None)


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


def _in_plain_turns(messages: Messages) -> Messages:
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
