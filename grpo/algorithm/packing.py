"""Lays groups out for the trainer as trees: a prompt once, and after it the completions that branch from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from grpo.algorithm.rollouts import Completion, Group

Shapes = list[tuple[int, list[int]]]
"""Each tree's prompt length and branch lengths."""


@dataclass(frozen=True, eq=False)
class Tree:
    prompt_ids: np.ndarray
    branches: tuple[Completion, ...]
    images: tuple[bytes, ...] = ()
    prompt_experts: np.ndarray | None = None

    @property
    def tokens(self) -> int:
        return len(self.prompt_ids) + sum(map(fed_tokens, self.branches))


def tree_of(group: Group, branches: Sequence[Completion] | None = None) -> Tree:
    return Tree(group.prompt_ids, tuple(branches or group.completions), group.images, group.prompt_experts)


def fed_tokens(completion: Completion) -> int:
    """A completion's last token is only predicted, so the model never has to read it."""
    return len(completion.ids) - 1


def completions_in(trees: Sequence[Tree]) -> list[Completion]:
    return [branch for tree in trees for branch in tree.branches]


def by_completion(completions: Sequence[Completion], values: np.ndarray) -> dict[Completion, np.ndarray]:
    """Cuts up a row that has a value for each completion token."""
    return dict(zip(completions, np.split(values, list(accumulate(len(c.ids) for c in completions))), strict=False))


def fill_microbatches(trees: Sequence[Tree], budget: int) -> Iterator[list[Tree]]:
    """Keeps the order of completions. Only a single sequence that is longer than `budget` exceeds it."""
    batch: list[Tree] = []
    room = budget
    for tree in trees:
        prompt, rest = len(tree.prompt_ids), tree.branches
        while rest:
            sizes = [size for size in accumulate(map(fed_tokens, rest)) if prompt + size <= room]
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
    shapes: Shapes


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
    ids, positions, predictors, end = [], [], [], 0
    for tree in trees:
        prompt = len(tree.prompt_ids)
        ids.append(tree.prompt_ids)
        positions.append(np.arange(prompt))
        end += prompt
        last_of_prompt = np.array([end - 1])
        for branch in tree.branches:
            offsets = np.arange(fed_tokens(branch))
            ids.append(branch.ids[:-1])
            positions.append(prompt + offsets)
            predictors += [last_of_prompt, end + offsets]
            end += len(offsets)
    shapes = [(len(tree.prompt_ids), [fed_tokens(branch) for branch in tree.branches]) for tree in trees]
    return Packed(np.concatenate(ids), np.concatenate(positions), np.concatenate(predictors), shapes)
