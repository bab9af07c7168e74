"""Cuts trees into micro-batches, and lays each out as the rows of tokens that a model reads."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch

from gpu.models.vision import Shown
from gpu.trainers.block_mask import BLOCK, block_mask_of
from gpu.trainers.tree_attention import Mask, Trees, runs_of
from gpu.trainers.tree_recurrence import TreeRecurrence
from gpu.workers.ranks import Ranks
from grpo.algorithm.packing import Segment, Tree, fill_microbatches, pack, packed_experts
from grpo.data.images.processor import Processor
from grpo.planning.plan import Plan

# Compiled code has a fixed length. Padding rows to one of a few lengths balances wasted tokens and compile time.
_COMPILED_LENGTHS = 4


@dataclass(frozen=True)
class Rows:
    ids: torch.Tensor
    positions: torch.Tensor
    """The same for every row."""
    predictors: torch.Tensor
    """For each completion token, the flat index of the token whose output predicts it."""
    trees: Trees | None
    """None for plain sequences."""
    starts: list[tuple[int, Tree]]
    """Each tree, with the flat index of its first token."""

    def experts(self) -> torch.Tensor | None:
        """The generator's, for each token."""
        starts, trees = zip(*self.starts, strict=True)
        found = packed_experts(trees, starts, self.ids.numel())
        return None if found is None else torch.from_numpy(found).to(self.ids.device)

    def shown(self, processor: Callable[[], Processor]) -> list[Shown]:
        return [
            Shown(start, start + tree.tokens, tree.prompt_ids, processor().pixels(tree.prompt_ids, tree.images))
            for start, tree in self.starts
            if tree.images
        ]


class Packer:
    def __init__(self, plan: Plan, ranks: Ranks, multiple: int = 1) -> None:
        """Rows are padded to a multiple of `multiple`."""
        self._device, self._ranks, self._multiple = torch.device(plan.device), ranks, multiple
        self._mixing = plan.architecture.mixing
        self.as_trees, self._flex = self._mixing.why_no_trees is None, plan.device == "cuda"
        self._most_tokens = plan.recipe.rollout.prompts * plan.recipe.group_size * plan.longest_sequence
        # Past this limit torch stops compiling, and flex attention then needs memory for every pair of tokens.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096

    def microbatches(self, trees: Sequence[Tree], budget: int) -> list[list[Tree]]:
        """Pads the list with empty micro-batches to the same length on all ranks, as each pass is a collective."""
        batches = list(fill_microbatches(trees, budget) if self.as_trees else _padded_microbatches(trees, budget))
        return batches + [[]] * (max(self._ranks.each(len(batches))) - len(batches))

    def compiled_lengths(self, budget: int) -> range:
        """The padded row lengths to compile. Only a single sequence longer than `budget` can need another."""
        if not (self.as_trees and self._flex):
            return range(0)
        pitch = self._pitch(budget)
        return range(pitch, min(budget, self._most_tokens) + pitch, pitch)

    def rows(self, trees: Sequence[Tree], budget: int, at_least: int = 0) -> Rows:
        return self._of_trees(trees, budget, at_least) if self.as_trees else self._of_sequences(trees)

    def _pitch(self, budget: int, tokens: int = 0) -> int:
        """The multiple that rows are padded to: a quarter of the budget, doubled as a long sequence doubles past it."""
        span = _round_up(budget, _COMPILED_LENGTHS * math.lcm(BLOCK, self._multiple))
        while 2 * span < tokens:
            span *= 2
        return span // _COMPILED_LENGTHS

    def _of_trees(self, trees: Sequence[Tree], budget: int, at_least: int) -> Rows:
        packed, tokens = pack(trees), sum(tree.tokens for tree in trees)
        length = _round_up(max(tokens, at_least), self._pitch(budget, tokens) if self._flex else self._multiple)
        padded = packed.segments + [Segment(tokens, length - tokens, None, 0)] * (length > tokens)
        masks: dict[int | None, Mask] = {
            window: block_mask_of(packed.segments, length, self._device, window)
            if self._flex
            else runs_of(padded, window)
            for window in self._mixing.windows
        }
        layout = Trees(masks, TreeRecurrence(padded, self._device) if self._mixing.is_recurrent else None)
        # Pad by repeating the row. A single pad token would send all the padding to the same experts.
        ids, positions = (self._tensor(np.resize(row, length)) for row in (packed.ids, packed.positions))
        starts = zip(accumulate((tree.tokens for tree in trees), initial=0), trees, strict=False)
        return Rows(ids[None], positions, self._tensor(packed.predictors), layout, [*starts])

    def _of_sequences(self, trees: Sequence[Tree]) -> Rows:
        # Padding comes last, where a causal model cannot see it.
        packs = [pack([tree]) for tree in trees]
        paths = [packed.sequences() for packed in packs]
        width = _round_up(max(len(path) for own in paths for path in own), self._multiple)
        rows, predictors, starts = list[np.ndarray](), [], []
        for tree, packed, own in zip(trees, packs, paths, strict=True):
            starts.append((len(rows) * width, tree))
            places = np.zeros(len(packed.ids), int)
            for path in own:  # A token that several rows have is trained in one of them.
                places[path] = len(rows) * width + np.arange(len(path))
                rows.append(np.pad(packed.ids[path], (0, width - len(path))))
            predictors.append(places[packed.predictors])
        ids, positions = self._tensor(np.stack(rows)), self._tensor(np.arange(width))
        return Rows(ids, positions, self._tensor(np.concatenate(predictors)), None, starts)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self._device)


def _padded_microbatches(trees: Sequence[Tree], budget: int) -> Iterator[list[Tree]]:
    singles = [replace(tree, branches=(branch,)) for tree in trees for branch in tree.branches]
    batch: list[Tree] = []
    rows = width = 0
    lengths = {tree: [*map(len, pack([tree]).sequences())] for tree in singles}
    for tree in sorted(singles, key=lambda tree: -max(lengths[tree])):
        if batch and (rows + len(lengths[tree])) * width > budget:
            yield batch
            batch, rows, width = [], 0, 0
        batch.append(tree)
        rows, width = rows + len(lengths[tree]), width or max(lengths[tree])
    if batch:
        yield batch


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
