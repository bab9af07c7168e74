"""Finds the prompts that are too long, without tokenizing those that plainly are not, or that a run never draws."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from grpo.data.data_set import DataSet
from grpo.data.images.files import is_nearly_black
from grpo.data.problems import Problem
from grpo.errors import BadInput

if TYPE_CHECKING:
    from grpo.data.tokenizer import Tokenizer

# Below this, a bound on the longest prompt serves as well as its true length.
_SURELY_SHORT = 8192
_ADDED_TOKENS = 8
# A data set up to this size is examined whole, however little of it a run draws.
ALWAYS_EXAMINED = 50_000
_ALWAYS_DECODED = 2_000


@dataclass(frozen=True)
class Examined:
    count: int
    too_long: list[int]
    longest: int
    """A length that none of the other prompts exceeds."""

    def followed_by(self, other: "Examined", start: int) -> "Examined":
        """`start` is the number of the other set's first problem."""
        too_long = [*self.too_long, *(start + at for at in other.too_long)]
        return Examined(self.count + other.count, too_long, max(self.longest, other.longest))


def examine(
    data: DataSet,
    orders: Iterable[np.ndarray],
    needed: int,
    measurer: "PromptMeasurer",
    check: Callable[[Problem], None],
) -> Examined:
    """Measures prompts in each sampling order until `needed` fit the limit, and calls `check` on each."""
    lengths = np.zeros(len(data), np.int64)
    least = _ALWAYS_DECODED if data.has_images else ALWAYS_EXAMINED
    for position, order in enumerate(orders):
        fitting = 0
        for seen, index in enumerate(order):
            # After the minimum number of prompts, stop if enough of them fit, or if none does.
            if seen >= (0 if position else least) and fitting >= needed:
                break
            if seen >= least and not fitting:
                break
            if not lengths[index]:
                problem = data[index]
                check(problem)
                lengths[index] = measurer.length(problem)
            fitting += bool(lengths[index] <= measurer.limit)
    is_long = lengths > measurer.limit
    return Examined(
        int(np.count_nonzero(lengths)), np.flatnonzero(is_long).tolist(), int(lengths[~is_long].max(initial=0))
    )


def _require_visible(problem: Problem) -> None:
    if any(map(is_nearly_black, problem.images)):
        raise BadInput(
            f"{problem.origin}: a 16-bit image uses so little of its range that the model would see it nearly black. "
            "Scale it to 8 bits or to the whole range, or set `data.strict: false`."
        )


class PromptMeasurer:
    def __init__(self, tokenizer: "Tokenizer", limit: int) -> None:
        self._tokenizer, self.limit = tokenizer, limit
        self.largest_tree = 0
        """For conversations: a bound on the tokens of any that fit, with all their branches."""
        self._template_bytes: dict[tuple[str, ...], int] = {}

    def length(self, problem: Problem) -> int:
        """The prompt's length in tokens: exact if over the limit, and otherwise an upper bound.

        One prompt of each sequence of roles goes through the chat template, so a template that refuses it does so now.
        """
        messages, processor = problem.messages, self._tokenizer.processor
        roles = tuple(message["role"] for message in messages)
        self._tokenizer.require_not_rendered(problem)
        if roles not in self._template_bytes:
            self._template_bytes[roles] = len(self._tokenizer.render(problem).encode()) + _ADDED_TOKENS
            self._tokenizer.require_every_role(problem)
        if unembedded := self._tokenizer.vocabulary.unembedded:
            text = self._tokenizer.render(problem)
            if any(token in text for token in unembedded):
                self._tokenizer.encode(problem)  # Raises an error that names the token.
        bound = len(repr(messages).encode()) + self._template_bytes[roles]  # A token stands for at least a byte.
        if processor:
            bound = len(self._tokenizer.render(problem).encode()) + _ADDED_TOKENS + processor.most_tokens(problem)
            if self._tokenizer.is_strict:
                _require_visible(problem)
        return bound if self.is_surely_short(bound) else max(len(self._tokenizer.encode(problem)), 1)

    def is_surely_short(self, bound: int) -> bool:
        return bound <= min(self.limit, _SURELY_SHORT)
