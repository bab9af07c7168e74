"""Gated DeltaNet over packed trees: a root starts from an empty state, and any other segment from its parent's last."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from grpo.algorithm.packing import Segment

DeltaRule = Callable[..., tuple[torch.Tensor, Any]]
"""Has flash-linear-attention's arguments, and returns the outputs with the last states."""
# The kernels work in chunks of this many tokens, so padding up to it is free.
_CHUNK = 64


class TreeRecurrence:
    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._device, self._segments, self._tokens = device, segments, sum(one.length for one in segments)
        self._contexts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        depths: dict[int | None, int] = {None: -1}
        levels: dict[int, list[int]] = {}
        for at, segment in enumerate(segments):
            depths[at] = depths[segment.parent] + 1
            levels.setdefault(depths[at], []).append(at)
        batched = [self._of_like_length(level) for level in levels.values()]
        """The batches of segments at each depth, from the roots down."""
        places = [self._padded(batch) for level in batched for batch in level]
        flat = np.concatenate([batch.flatten() for batch in places])
        self._shapes, self._places = [batch.shape for batch in places], self._tensor(flat)
        self._back = self._tensor(flat.argsort(kind="stable")[: self._tokens])
        rows: dict[int | None, int] = {at: row for level in batched for row, at in enumerate(chain(*level))}
        self._origins = [
            [self._tensor([rows[segments[at].parent] for at in batch]) if depth else None for batch in level]
            for depth, level in enumerate(batched)
        ]
        """For each batch, where its parents' states are among those of the level before."""
        self.calls = 0

    def with_context(self, row: torch.Tensor, reach: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For a causal convolution over `row`, which is 1 x tokens x channels.

        Puts before each segment the `reach` tokens that it follows, or zeros. Also returns where the row's own are now.
        """
        self.calls += 1
        if reach not in self._contexts:
            places, is_own = [], []
            last: dict[int | None, np.ndarray] = {None: np.full(reach, self._tokens)}
            for at, segment in enumerate(self._segments):
                places.append(np.r_[last[segment.parent], segment.places])
                last[at] = places[-1][segment.length :]
                is_own += [False] * reach + [True] * segment.length
            self._contexts[reach] = self._tensor(np.concatenate(places)), self._tensor(np.flatnonzero(is_own))
        extended, own = self._contexts[reach]
        return _taken(row, extended), own

    def scan(self, rule: DeltaRule, *tensors: torch.Tensor) -> torch.Tensor:
        """Takes queries, keys, values, log-decays and betas, each 1 x tokens x heads x ...

        Segments are batched by length and padded with zeros, which leave the state as it is.
        """
        self.calls += 1
        pieces = [_taken(t, self._places)[0].split([rows * width for rows, width in self._shapes]) for t in tensors]
        batches = ([piece[at].unflatten(0, shape) for piece in pieces] for at, shape in enumerate(self._shapes))
        outputs, states = [], torch.empty(0)
        for depth, level in enumerate(self._origins, 1):
            is_continued, found = depth < len(self._origins), []
            for origins, (q, k, v, g, beta) in zip(level, batches, strict=False):
                state = None if origins is None else states.index_select(0, origins)
                found.append(rule(q, k, v, g=g, beta=beta, initial_state=state, output_final_state=is_continued))
            outputs += [output.flatten(0, 1) for output, _ in found]
            states = torch.cat([state for _, state in found]) if is_continued else states
        return torch.cat(outputs).index_select(0, self._back)[None]

    def _of_like_length(self, level: Sequence[int]) -> list[list[int]]:
        """Batches in which at most half is padding, each with its longest first."""
        batches: list[list[int]] = []
        for at in sorted(level, key=lambda at: -self._segments[at].length):
            if not batches or self._segments[batches[-1][0]].length > max(2 * self._segments[at].length, _CHUNK):
                batches.append([])
            batches[-1].append(at)
        return batches

    def _padded(self, batch: Sequence[int]) -> np.ndarray:
        rows = [self._segments[at].places for at in batch]
        return np.stack([np.pad(row, (0, len(rows[0]) - len(row)), constant_values=self._tokens) for row in rows])

    def _tensor(self, values: np.ndarray | list[int]) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def _taken(row: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """The place after the last token stands for zeros."""
    return pad(row, (0, 0) * (row.ndim - 2) + (0, 1)).index_select(1, places)
