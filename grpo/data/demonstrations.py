"""For `sft`: a row's conversation as a group of one completion.

Each of the assistant's turns is trained after exactly the prompt that it would get at inference. Where a template
writes a turn differently once it is history, as by dropping its reasoning, the completion branches.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from grpo.algorithm.rollouts import Assignment, Completion, Group
from grpo.data.lengths import PromptMeasurer
from grpo.data.problems import Problem
from grpo.data.tokenizer import Tokenizer
from grpo.errors import BadInput
from grpo.turns.trees import as_tree
from grpo.turns.unfinished import Tokens

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OPENS, _CLOSES = "<think>", "</think>"


class Turn(NamedTuple):
    asked: Problem
    reply: str
    """What the model is to write, with the token that ends its turn."""


def turns_of(problem: Problem, tokenizer: Tokenizer) -> list[Turn]:
    messages = [*problem.messages, *problem.demonstration]
    first = next((at + 1 for at, message in enumerate(messages) if message["role"] not in ("system", "assistant")), 1)
    turns = [
        Turn(asked, _reply(asked, message, tokenizer))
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
        turns = turns_of(problem, self._tokenizer)
        of_prompt = super().length
        bound = max(of_prompt(asked) + len(reply.encode()) for asked, reply in turns)
        if self.is_surely_short(bound):
            return bound
        return max(len(context) + len(reply.ids) for context, reply in _encoded(turns, self._tokenizer, 0))


def _encoded(turns: list[Turn], tokenizer: Tokenizer, version: int) -> Iterator[tuple[np.ndarray, Tokens]]:
    for asked, reply in turns:
        ids = tokenizer.vocabulary.embedded(tokenizer.encode_reply(reply), f"{asked.origin}: its reply")
        yield tokenizer.encode(asked), Tokens(ids, np.zeros(len(ids), np.float32), np.full(len(ids), version, np.int32))


def _reply(asked: Problem, message: dict[str, Any], tokenizer: Tokenizer) -> str:
    prompt, content = tokenizer.render(asked), message["content"]
    reasoning = next((text for key in _REASONING_KEYS if isinstance(text := message.get(key), str) and text), "")
    if not (content.strip() or message.get("tool_calls")):
        raise BadInput(f"{asked.origin}: a reply of the assistant's is empty.")
    if mark := next((mark for mark in tokenizer.stop_marks if mark in content.removesuffix(mark) + reasoning), None):
        raise BadInput(f"{asked.origin}: a reply holds {mark}, at which the model stops.")
    text = ""
    if tokenizer.has_chat_template and asked.messages[-1]["role"] != "assistant":
        whole = tokenizer.render(replace(asked, prompt=[*asked.messages, message]), is_finished=True)
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else ""
    if not (text.strip() and _holds(text, content, reasoning)):
        text = _as_given(asked, prompt, message, reasoning)
    ends = [text.index(mark) + len(mark) for mark in tokenizer.stop_marks if mark in text]
    return text[: min(ends)] if ends else text + tokenizer.end_of_turn(calls_tools=bool(message.get("tool_calls")))


def _holds(written: str, *texts: str) -> bool:
    """Whatever the template has done to the white space and to the marks around the reasoning."""
    pieces = (piece for text in texts for piece in re.split(f"{_OPENS}|{_CLOSES}", text))
    squeezed = "".join(written.split())
    return all("".join(piece.split()) in squeezed for piece in pieces)


def _as_given(asked: Problem, prompt: str, message: dict[str, Any], reasoning: str) -> str:
    """For a template that writes a finished turn otherwise than the model would, and for plain text."""
    content, is_open = str(message["content"]), prompt.rstrip().endswith(_OPENS)
    if message.get("tool_calls") or (reasoning and not is_open):
        what = "tool calls" if message.get("tool_calls") else "reasoning"
        raise BadInput(
            f"{asked.origin}: the model's chat template does not write a reply's {what} after its prompt. "
            "Put that into the message's `content`, as the model is to write it."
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
