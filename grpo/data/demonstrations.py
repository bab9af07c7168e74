"""For `sft`: a row's conversation as a group of one completion.

Each of the assistant's turns is trained after exactly the prompt that it would get at inference. Where a template
writes a turn differently once it is history, as by dropping its reasoning, the completion branches.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from grpo.algorithm.rollouts import Assignment, Completion, Group
from grpo.data.lengths import PromptMeasurer
from grpo.data.problems import Problem
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from grpo.turns.trees import as_tree, shared_length
from grpo.turns.unfinished import Tokens

_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_HEADER = 10
"""Characters at the end of a prompt that show how it opens the reply."""
_OPENS, _CLOSES = "<think>", "</think>"


class Turn(NamedTuple):
    asked: Problem
    prompt: str
    reply: str
    """What the model is to write, with the token that ends its turn."""


def turns_of(problem: Problem, tokenizer: Tokenizer) -> list[Turn]:
    messages = [*problem.messages, *problem.demonstration]
    for role in (message["role"] for message in messages if tokenizer.is_strict and message["role"] not in _ROLES):
        raise BadInput(
            f"{problem.origin}: it has a message with the role {role!r}, and only `assistant` is trained on. "
            f"Use {', '.join(_ROLES[:4])}, or set `data.strict: false`."
        )
    first = next((at + 1 for at, message in enumerate(messages) if message["role"] not in ("system", "assistant")), 1)
    turns = [
        _turn(asked, message, tokenizer)
        for at, message in enumerate(messages)
        if at >= (first if problem.is_conversation else len(problem.messages))
        and message["role"] == "assistant"
        and message.get("weight") != 0
        for asked in [replace(problem, prompt=messages[:at], system_prompt=None)]
    ]
    if not turns:
        raise BadInput(f"{problem.origin}: it has no reply of the assistant's to train on.")
    return turns


def demonstration_group(assignment: Assignment, tokenizer: Tokenizer, version: int) -> Group:
    """`version` is that of the policy which trains on it, or is evaluated."""
    problem, turns = assignment.problem, turns_of(assignment.problem, tokenizer)
    encoded = [*_encoded(turns, tokenizer, version)]
    prompt = encoded[0][0]
    tokens, mask, parents = as_tree(prompt, encoded)
    text = tokenizer.decode(encoded[-1][1].ids, with_special=True)
    completion = Completion(tokens.ids, tokens.logprobs, mask, text, truncated=False, versions=tokens.versions)
    if not np.array_equal(parents, completion.parents_after(len(prompt))):
        completion = replace(completion, parents=parents)
    return Group(
        *(assignment.id, assignment.problem_index, turns[-1].asked.text, prompt, (completion,)),
        images=problem.images,
        set=problem.set.name,
    )


class ConversationMeasurer(PromptMeasurer):
    def length(self, problem: Problem) -> int:
        """Of the longest turn with its prompt. It also finds the rows that the template cannot write."""
        turns, of_prompt = turns_of(problem, self._tokenizer), super().length
        sequences = [np.frombuffer((turn.prompt + turn.reply).encode(), np.uint8) for turn in turns]
        length = max(of_prompt(turn.asked) + len(turn.reply.encode()) for turn in turns)
        if not self.is_surely_short(length + _branched_off(sequences)):
            sequences = [np.r_[context, reply.ids] for context, reply in _encoded(turns, self._tokenizer, 0)]
            length = max(map(len, sequences))
        if length <= self.limit:
            self.largest_tree = max(self.largest_tree, length + _branched_off(sequences))
        return length


def _branched_off(sequences: list[np.ndarray]) -> int:
    """How much of each turn the next one does not begin with. One pass has to hold all of that too."""
    return sum(len(one) - shared_length(one, following) for one, following in pairwise(sequences))


def _encoded(turns: list[Turn], tokenizer: Tokenizer, version: int) -> Iterator[tuple[np.ndarray, Tokens]]:
    for asked, prompt, reply in turns:
        ids = tokenizer.vocabulary.embedded(tokenizer.encode_after(prompt, reply), f"{asked.origin}: its reply")
        yield tokenizer.encode(asked), Tokens(ids, np.zeros(len(ids), np.float32), np.full(len(ids), version, np.int32))


def _turn(asked: Problem, message: dict[str, Any], tokenizer: Tokenizer) -> Turn:
    prompt, content = tokenizer.render(asked), message["content"]
    reasoning = next((text for key in _REASONING_KEYS if isinstance(text := message.get(key), str) and text), "")
    if not (content.strip() or message.get("tool_calls")):
        raise BadInput(f"{asked.origin}: a reply of the assistant's is empty.")
    if mark := next((mark for mark in tokenizer.stop_marks if mark in content.removesuffix(mark) + reasoning), None):
        raise BadInput(f"{asked.origin}: a reply holds {mark}, at which the model stops.")
    calls = [str(call.get("function", call).get("name")) for call in message.get("tool_calls") or ()]
    written = (
        text for text in _as_written(asked, prompt, message, tokenizer) if _holds(text, content, reasoning, *calls)
    )
    text = next(written, None) or _as_given(asked, prompt, message, reasoning)
    ends = [text.index(mark) + len(mark) for mark in tokenizer.stop_marks if mark in text]
    return Turn(asked, prompt, text[: min(ends)] if ends else text + tokenizer.end_of_turn(calls_tools=bool(calls)))


def _as_written(asked: Problem, prompt: str, message: dict[str, Any], tokenizer: Tokenizer) -> Iterator[str]:
    """What the template writes for the reply: in its place, and as a first reply, in case it rewrites the history."""
    if not tokenizer.has_chat_template or asked.messages[-1]["role"] == "assistant":
        return
    for before in (asked, Problem(asked.origin, ".")):
        start = prompt if before is asked else tokenizer.render(before)
        whole = tokenizer.render(replace(before, prompt=[*before.messages, message]), is_finished=True)
        if whole.startswith(start) and prompt.endswith(start[-_HEADER:]):
            yield whole.removeprefix(start)


def _holds(written: str, *texts: str) -> bool:
    """Whatever the template has done to the white space and to the marks around the reasoning."""
    pieces = (piece for text in texts for piece in re.split(f"{_OPENS}|{_CLOSES}", text))
    squeezed = "".join(written.split())
    return all("".join(piece.split()) in squeezed for piece in pieces)


def _as_given(asked: Problem, prompt: str, message: dict[str, Any], reasoning: str) -> str:
    """For a template that writes a finished turn otherwise than the model would, and for plain text."""
    content, is_open = str(message["content"]), prompt.rstrip().endswith(_OPENS)
    if message.get("tool_calls"):
        raise BadInput(
            f"{asked.origin}: the model's chat template does not write this reply's tool calls. Name the functions "
            "in the recipe's `tools`, or put the calls into the message's `content` as the model is to write them."
        )
    if (reasoning and not is_open) or (_CLOSES in content and prompt.rstrip().endswith(_CLOSES)):
        raise BadInput(
            f"{asked.origin}: the model's chat template has no place for this reply's reasoning. Turn reasoning on in "
            "`data.chat_template_args`, or for a template without it, put it into the message's `content`."
        )
    if not is_open:
        return " " * (prompt.endswith("Assistant:") and not content[0].isspace()) + content
    content = f"{reasoning.strip()}\n{_CLOSES}\n\n{content}" if reasoning else content
    if _CLOSES not in content:
        raise BadInput(
            f"{asked.origin}: the model's chat template opens its reasoning with {_OPENS}, and this reply has no "
            f"{_CLOSES}. Add the reasoning, or turn it off in `data.chat_template_args`."
        )
    return content.lstrip().removeprefix(_OPENS).lstrip("\n")
