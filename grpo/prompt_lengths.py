"""Finds the prompts that are too long, without tokenizing those that plainly are not."""

from grpo.problems import Problem
from grpo.tokenizer import Tokenizer

# Below this, a bound on the longest prompt serves as well as its true length.
_SURELY_SHORT = 1024
_ADDED_TOKENS = 8


def measure_prompts(problems: list[Problem], tokenizer: Tokenizer, limit: int) -> tuple[list[int], int]:
    """The indices of the prompts over `limit`, and a length that none of the others exceeds.

    One prompt of each sequence of roles goes through the chat template, so a template that refuses it does so now.
    """
    template_bytes: dict[tuple[str, ...], int] = {}
    too_long, longest = [], 0
    for index, problem in enumerate(problems):
        roles = tuple(message["role"] for message in problem.messages)
        own_bytes = len(repr(problem.messages).encode())
        if roles not in template_bytes:
            template_bytes[roles] = len(tokenizer.render(problem).encode()) + _ADDED_TOKENS
        length = own_bytes + template_bytes[roles]  # A token stands for at least a byte.
        if length > min(limit, _SURELY_SHORT):
            length = len(tokenizer.encode(problem))
        if length > limit:
            too_long.append(index)
        else:
            longest = max(longest, length)
    return too_long, longest
