"""An agent's answered requests: which one a new request continues."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grpo.data.problems import Messages
from grpo.turns.agents.requests import ChatRequest
from grpo.turns.unfinished import Tokens


@dataclass(frozen=True)
class Exchange:
    request: ChatRequest
    context: np.ndarray
    """The ids that the reply was sampled after."""
    reply: Tokens
    said: dict[str, Any]
    """The reply as the agent got it, and as it comes back in a later request."""

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate([self.context, self.reply.ids])


def continued_by(request: ChatRequest, earlier: Sequence[Exchange]) -> tuple[Exchange, Messages] | None:
    """The exchange that the request repeats unchanged, if it adds only tools' results and then a user's messages."""
    new = after_the_last_reply(request.messages)
    history, roles = request.messages[: -len(new) or None], [message["role"] for message in new]
    if not new or roles != ["tool"] * roles.count("tool") + ["user"] * roles.count("user"):
        return None
    for one in reversed(earlier):
        theirs = [*one.request.messages, one.said]
        if one.request.tools == request.tools and len(theirs) == len(history) and all(map(_repeats, history, theirs)):
            return one, new
    return None


def after_the_last_reply(messages: Messages) -> Messages:
    last = max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
    return messages[last + 1 :]


def _repeats(message: dict[str, Any], original: dict[str, Any]) -> bool:
    """Frameworks give calls ids of their own and a reply the name of its agent, and few send its reasoning back."""

    def meaning(one: dict[str, Any]) -> object:
        name = one.get("name") if one["role"] != "assistant" else None
        return one["role"], one["content"], name, [call["function"] for call in one.get("tool_calls", ())]

    reasoning = message.get("reasoning_content")
    return meaning(message) == meaning(original) and reasoning in (None, original.get("reasoning_content"))
