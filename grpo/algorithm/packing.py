"""Lays groups out for the trainer as trees, in which whatever several sequences begin with is there once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from grpo.algorithm.rollouts import Completion, Group


class Segment(NamedTuple):
    """Tokens in a row that follow each other without a fork. All that goes on from a segment comes right after it."""

    start: int
    length: int
    parent: int | None
    """The index of the segment whose last token it follows."""
    position: int
    """Of its first token, in its own sequences."""

    @property
    def places(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.length)


@dataclass(frozen=True, eq=False)
class Tree:
    prompt_ids: np.ndarray
    branches: tuple[Completion, ...]
    images: tuple[bytes, ...] = ()
    prompt_experts: np.ndarray | None = None

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + sum(fed_tokens(branch, len(self.prompt_ids)) for branch in self.branches)


def tree_of(group: Group, branches: Sequence[Completion] | None = None) -> Tree:
    return Tree(group.prompt_ids, tuple(branches or group.completions), group.images, group.prompt_experts)


def fed_tokens(completion: Completion, prompt_tokens: int) -> int:
    """A token that nothing follows is only predicted, so the model never has to read it."""
    parents = completion.parents
    return len(completion.ids) - 1 if parents is None else len(np.unique(parents[parents >= prompt_tokens]))


def completions_in(trees: Sequence[Tree]) -> list[Completion]:
    return [branch for tree in trees for branch in tree.branches]


def by_completion(completions: Sequence[Completion], values: np.ndarray) -> dict[Completion, np.ndarray]:
    """Cuts up a row that has a value for each completion token."""
    return dict(zip(completions, np.split(values, list(accumulate(len(c.ids) for c in completions))), strict=False))


def fill_microbatches(trees: Sequence[Tree], budget: int) -> Iterator[list[Tree]]:
    """Keeps the order of completions. Only a single completion that is longer than `budget` exceeds it."""
    batch: list[Tree] = []
    room = budget
    for tree in trees:
        prompt, rest = len(tree.prompt_ids), tree.branches
        while rest:
            sizes = [size for size in accumulate(fed_tokens(one, prompt) for one in rest) if prompt + size <= room]
            # Splitting a group computes its prompt twice, so split only to fill a gap that is larger than the prompt.
            if batch and len(sizes) < len(rest) and (not sizes or sizes[-1] < prompt):
                yield batch
                batch, room = [], budget
                continue
            taken = max(len(sizes), 1)
            batch.append(replace(tree, branches=rest[:taken]))
            room -= batch[-1].tokens
            rest = rest[taken:]
    if batch:
        yield batch


@dataclass(frozen=True)
class Packed:
    """Trees in one row of tokens."""

    ids: np.ndarray
    positions: np.ndarray
    predictors: np.ndarray
    """For each completion token, the index of the token whose output predicts it."""
    segments: list[Segment]

    def sequences(self) -> list[np.ndarray]:
        """The places of each sequence from a root to a leaf."""
        found: list[np.ndarray] = []
        for segment in self.segments:
            found.append(segment.places if segment.parent is None else np.r_[found[segment.parent], segment.places])
        continued = {segment.parent for segment in self.segments}
        return [places for at, places in enumerate(found) if at not in continued]


def packed_experts(trees: Sequence[Tree], starts: Sequence[int], tokens: int) -> np.ndarray | None:
    """The generator's experts for a pass in which the trees begin at `starts`, with -1 for padding."""
    experts = None
    for tree, start in zip(trees, starts, strict=True):
        if tree.prompt_experts is not None:
            experts = np.full((tokens, *tree.prompt_experts.shape[1:]), -1, np.int16) if experts is None else experts
            branches = [branch.experts for branch in tree.branches if branch.experts is not None]
            experts[start : start + tree.tokens] = np.concatenate([tree.prompt_experts, *branches])
    return experts


def pack(trees: Sequence[Tree]) -> Packed:
    """Each tree begins with its whole prompt. Completions that do not branch keep their order."""
    ids, parents, in_prompt = _joined(trees)
    is_fed = in_prompt.copy()
    is_fed[parents[parents >= 0]] = True
    fed = np.flatnonzero(is_fed)
    # From here on, tokens are counted among the fed ones. The extra entry keeps a parent of -1 as it is.
    numbers = np.append(is_fed.cumsum() - 1, -1)
    segments, order = _depth_first(numbers[parents[fed]], in_prompt[fed])
    places = np.append(order.argsort(), 0)  # A token that follows nothing is never trained on, so any predictor serves.
    positions = np.concatenate([segment.position + np.arange(segment.length) for segment in segments])
    return Packed(ids[fed[order]], positions, places[numbers[parents[~in_prompt]]], segments)


def _joined(trees: Sequence[Tree]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All ids, each with the index of the one that it follows, and with whether it is in a prompt."""
    pieces, end = [], 0
    for tree in trees:
        root, prompt = end, len(tree.prompt_ids)
        pieces.append((tree.prompt_ids, np.r_[-1, root : root + prompt - 1], np.ones(prompt, bool)))
        end += prompt
        for branch in tree.branches:
            own = branch.parents_after(prompt)
            parents = np.where(own >= prompt, own - prompt + end, np.where(own < 0, -1, own + root))
            pieces.append((branch.ids, parents, np.zeros(len(own), bool)))
            end += len(own)
    ids, parents, in_prompt = map(np.concatenate, zip(*pieces, strict=True))
    return ids, parents, in_prompt


def _depth_first(parents: np.ndarray, in_prompt: np.ndarray) -> tuple[list[Segment], np.ndarray]:
    """Cuts the tokens at each fork and after each prompt. Also returns which token is at each place of the row."""
    children = np.bincount(parents + 1)[parents + 1]
    is_start = (parents != np.arange(len(parents)) - 1) | (parents < 0) | (children > 1)
    is_start |= in_prompt[parents] != in_prompt
    starts = np.flatnonzero(is_start).tolist()
    following = defaultdict(list)
    for start, end in zip(starts, [*starts[1:], len(parents)], strict=True):
        following[int(parents[start])].append(range(start, end))
    segments: list[Segment] = []
    order, filled = np.empty(len(parents), int), 0
    stack: list[tuple[range, int | None, int]] = [(tokens, None, 0) for tokens in reversed(following[-1])]
    while stack:
        tokens, parent, position = stack.pop()
        stack += [(child, len(segments), position + len(tokens)) for child in reversed(following[tokens[-1]])]
        segments.append(Segment(filled, len(tokens), parent, position))
        order[filled : filled + len(tokens)] = np.arange(tokens.start, tokens.stop)
        filled += len(tokens)
    return segments, order
