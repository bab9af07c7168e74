"""An agent's episode while it grows: turns each request into ids, and each reply into a response.

A request that is refused gets a reply of no tokens, so that every request has a reply in the episode's log.
"""

import json
from bisect import bisect_left
from typing import Any

import numpy as np

from grpo.algorithm.rollouts import Completion, Ending, Episode, Sampling
from grpo.data.problems import Messages, Problem
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from grpo.rewards.reasoning import split_reply
from grpo.turns.agents.exchanges import Exchange, after_the_last_reply, continued_by
from grpo.turns.agents.requests import CONTEXT_TOO_LONG, TOO_MANY_TURNS, ChatRequest, Refusal, read_messages
from grpo.turns.agents.responses import chat_completion
from grpo.turns.chat import in_plain_turns
from grpo.turns.episode_state import MAX_CALLS_A_TURN, EpisodeState
from grpo.turns.exchange import Answer, Question, Respond
from grpo.turns.settings import Turns
from grpo.turns.trees import as_tree, shared_length
from grpo.turns.unfinished import Tokens

_MOST_REFUSALS = 32
# Generators know no stop strings. So a reply is sampled in pieces, each as long as all before it, and then cut.
_FIRST_PIECE = 64
_ANY_TOOL = {"any_tool": {"name": "any_tool", "description": "", "parameters": {"type": "object", "properties": {}}}}
_NEUTRAL = {"frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "parallel_tool_calls": True}


class AgentState(EpisodeState):
    def __init__(self, tokenizer: Tokenizer, turns: Turns, sampling: Sampling, longest_request: int) -> None:
        super().__init__(tokenizer, turns, True, sampling.max_new_tokens)
        self._turns, self._sampling, self._longest_request = turns, sampling, longest_request
        self.exchanges: list[Exchange] = []
        self.warnings: set[str] = set()
        self._result: float | None = 0.0
        self._context, self._refusals = np.zeros(0, np.int32), 0
        self._request: ChatRequest | Refusal = Refusal("")
        self._limit: Ending | None = None
        """The limit that the latest request was refused for."""
        self._has_stop_string = False

    @property
    def ids(self) -> np.ndarray:
        """All that the next token follows."""
        return np.concatenate([self._context, self.log.begun.ids])

    @property
    def reply_limit(self) -> int:
        request, sampled = self._request, self.log.begun.ids
        if isinstance(request, Refusal) or self._has_stop_string or self._has_ended(sampled):
            return 0
        left = min(super().reply_limit, (request.max_tokens or self._room) - len(sampled))
        return min(left, max(len(sampled), _FIRST_PIECE)) if request.stop else left

    @property
    def is_mid_reply(self) -> bool:
        return isinstance(self._request, ChatRequest) and bool(self._request.stop and self.reply_limit)

    def after_reset(self, answer: Answer) -> None:
        self.log.opening = answer
        self._take(answer)

    def after_answer(self, answer: Answer) -> None:
        self.log.answers.append(answer)
        self._take(answer)

    def extend_reply(self, tokens: Tokens) -> None:
        super().extend_reply(tokens)
        ids = self.log.begun.ids
        if len(tokens.ids) and self._stop_in(ids) is not None:
            count = bisect_left(range(len(ids)), True, 1, key=lambda end: self._stop_in(ids[:end]) is not None)
            self.log.begun, self._has_stop_string = Tokens(*(values[:count] for values in self.log.begun)), True

    def end_reply(self) -> Question:
        reply, self.log.begun = self.log.begun, Tokens()
        self.log.replies.append(reply)
        request = self._request
        return Respond(json.dumps(request.body if isinstance(request, Refusal) else self._respond(request, reply)))

    def completion_after(self, prompt: np.ndarray) -> Completion:
        assert self.ending
        episode = Episode(self._messages, self.ending, self._result, self._calls_made, self._errors, self.failure)
        if self.exchanges:
            tokens, mask, parents = as_tree(prompt, ((one.context, one.reply) for one in self.exchanges))
        else:  # A completion has at least one id. This one is not trained on.
            tokens = Tokens(prompt[-1:], np.zeros(1, np.float32), np.zeros(1, np.int32))
            mask, parents = np.zeros(1, bool), np.array([len(prompt) - 1])
        return Completion(
            tokens.ids,
            tokens.logprobs,
            mask,
            self.text,
            self.ending == "tokens",
            episode=episode,
            begins_in_reasoning=self.begins_in_reasoning,
            versions=tokens.versions,
            parents=None if (parents == len(prompt) - 1 + np.arange(len(parents))).all() else parents,
        )

    def _take(self, answer: Answer) -> None:
        self._errors += answer.errors
        self.warnings |= {f"An agent's request was refused. {reason}" for reason in answer.refusals}
        if answer.failure:
            self.ending, self.failure = "lost", answer.failure
        elif answer.request is None:
            self.ending, self._result = self._limit or "done", answer.reward
        else:
            self._limit, self._has_stop_string = None, False
            try:
                self._request = self._accepted(ChatRequest(**json.loads(answer.request)))
            except Refusal as refusal:
                self._request, self._refusals = refusal, self._refusals + 1
                self.ending = (self._limit or "turns") if self._refusals > _MOST_REFUSALS else None

    def _accepted(self, request: ChatRequest) -> ChatRequest:
        """Makes its context. Raises `Refusal`."""
        if self.turns >= self._turns.max:
            self._limit = "turns"
            raise Refusal(f"The episode has had its {self._turns.max} replies (`turns.max`).", None, TOO_MANY_TURNS)
        try:
            context, new = self._encoded(request)
        except BadInput as error:
            self.warnings.add(f"An agent's request was refused. {error}")
            raise Refusal(str(error), "messages") from None
        known = max((shared_length(context, one.ids) for one in self.exchanges), default=len(context))
        if len(context) > self._longest_request:
            setting = "`data.max_prompt_tokens`"
            self.warnings.add(
                f"An agent's request was refused, as it has over {self._longest_request} tokens ({setting})."
            )
            raise self._too_long(self._longest_request, len(context), setting)
        if len(context) - known >= self._room:
            self.warnings.add("An agent's request was refused, as its episode had too little of `max_new_tokens` left.")
            raise self._too_long(known + max(self._room - 1, 0), len(context), "the rest of `max_new_tokens`")
        self._room, self._context = self._room - (len(context) - known), context
        self._messages += new if self.exchanges else []
        last = request.messages[-1]
        prefill = last["content"] * (last["role"] == "assistant")
        self.begins_in_reasoning = self._tokenizer.leaves_reasoning_open(context, prefill)
        in_force = _NEUTRAL | {name: getattr(self._sampling, name) for name in ("temperature", "top_p", "top_k")}
        for name in (name for name, value in request.wishes.items() if value != in_force.get(name)):
            self.warnings.add(f"The agent's `{name[:50]}` is overruled, as the recipe decides how the model samples.")
        return request

    def _encoded(self, request: ChatRequest) -> tuple[np.ndarray, Messages]:
        """The request's ids, and the messages that it adds."""
        tokenizer = self._tokenizer.with_tools(request.tools)
        if continued := continued_by(request, self.exchanges):
            earlier, new = continued
            ids = tokenizer.encode_observations(self._defused(new), after_stop=self._has_ended(earlier.reply.ids))
            return np.concatenate([earlier.ids, ids]), new
        messages = self._defused(request.messages)
        # After a handoff, the history has calls although no tool is offered. A template without tools would drop them.
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and not (request.tools or tokenizer.with_tools(_ANY_TOOL).chat.native_format):
            messages = in_plain_turns(messages)
        problem = Problem("The request", messages)
        tokenizer.require_every_role(problem)
        return tokenizer.encode(problem), after_the_last_reply(request.messages)

    def _defused(self, messages: Messages) -> Messages:
        defused = self._tokenizer.without_control_tokens
        return [one | {"content": defused(one["content"])} if one["role"] == "tool" else one for one in messages]

    def _too_long(self, most: int, tokens: int, setting: str) -> Refusal:
        """Frameworks look for these words as well as for the code."""
        self._limit = "tokens"
        message = f"This model's maximum context length is {most} tokens ({setting}). Your messages have {tokens}."
        return Refusal(message, "messages", CONTEXT_TOO_LONG)

    def _respond(self, request: ChatRequest, reply: Tokens) -> dict[str, Any]:
        tokenizer, ids = self._tokenizer.with_tools(request.tools), reply.ids
        self.turns, self._room, self.text = self.turns + 1, self._room - len(ids), tokenizer.decode(ids)
        self.text, calls = self.text[: self._stop_in(ids)], tokenizer.calls_in(ids, self.begins_in_reasoning)
        if len(calls) > MAX_CALLS_A_TURN or any(call.flaw for call in calls):  # The agent gets them as text.
            calls, self._errors = [], self._errors + 1
        self._calls_made += len(calls)
        reading = split_reply(self.text, self.begins_in_reasoning)
        is_cut = not (self._has_stop_string or self._has_ended(ids))
        response = chat_completion(
            self.turns, reading, calls, is_cut=is_cut, prompt_tokens=len(self._context), tokens=len(ids)
        )
        (said,) = read_messages([response["choices"][0]["message"]])
        self.exchanges.append(Exchange(request, self._context, reply, said))
        self._messages.append({key: said[key] for key in said if key != "reasoning_content"} | {"content": self.text})
        self._limit = "tokens" if is_cut and not self._room else None
        return response

    def _has_ended(self, ids: np.ndarray) -> bool:
        return bool(len(ids)) and int(ids[-1]) in self._tokenizer.stop_ids

    def _stop_in(self, ids: np.ndarray) -> int | None:
        """Where the first stop string begins in their text."""
        stops = self._request.stop if isinstance(self._request, ChatRequest) else []
        text = self._tokenizer.decode(ids) if stops else ""
        return min((at for stop in stops if (at := text.find(stop)) >= 0), default=None)
