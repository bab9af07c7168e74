"""Writes a reply in OpenAI's format, whole or as a stream."""

import json
import re
from typing import Any

from grpo.rewards.reasoning import Reading
from grpo.turns.exchange import ToolCall

MODEL = "policy"
_START_OF_A_CALL = re.compile(r'<[^\s>]*(?:tool|function|call|DSML)|\[TOOL_CALLS|\{\s*"', re.IGNORECASE)


def chat_completion(
    turn: int, reply: Reading, calls: list[ToolCall], *, is_cut: bool, prompt_tokens: int, tokens: int
) -> dict[str, Any]:
    """It has no time or random id, so that an agent which is given it again does the same again."""
    message: dict[str, Any] = {"role": "assistant", "content": reply.final}
    message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    if calls:
        message["content"] = _START_OF_A_CALL.split(reply.final, 1)[0].strip() or None
        message["tool_calls"] = [
            {
                "id": f"c{turn:05d}{at:03d}",  # Mistral's templates insist on nine characters.
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for at, call in enumerate(calls)
        ]
    reason = "tool_calls" if calls else "length" if is_cut else "stop"
    return {
        "id": f"chatcmpl-{turn}",
        "object": "chat.completion",
        "created": 0,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens, "total_tokens": prompt_tokens + tokens},
    }


def as_events(completion: dict[str, Any], *, with_usage: bool) -> str:
    """The reply is whole by now, so it comes in one piece."""
    (choice,), head = completion["choices"], completion | {"object": "chat.completion.chunk", "usage": None}
    calls = [call | {"index": at} for at, call in enumerate(choice["message"].get("tool_calls", ()))]
    whole = choice["message"] | ({"tool_calls": calls} if calls else {})
    deltas: list[tuple[dict[str, Any], str | None]] = [(whole, None), ({}, choice["finish_reason"])]
    chunks = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]} for delta, reason in deltas]
    chunks += [head | {"choices": [], "usage": completion["usage"]}] * with_usage
    return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
