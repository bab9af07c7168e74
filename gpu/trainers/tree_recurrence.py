"""Gated DeltaNet over packed trees: a prompt starts from an empty state, and each branch from its prompt's last."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from grpo.algorithm.packing import Shapes

DeltaRule = Callable[..., tuple[torch.Tensor, Any]]
"""Has flash-linear-attention's arguments, and returns the outputs with the last states."""
# The kernels work in chunks of this many tokens, so padding up to it is free.
_CHUNK = 64


class _Segment(NamedTuple):
    start: int
    length: int
    tree: int


class TreeRecurrence:
    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self._device, self._prompts, self._branches, end = device, list[_Segment](), list[_Segment](), 0
        for tree, (prompt, branches) in enumerate(shapes):
            for at, length in enumerate((prompt, *filter(None, branches))):
                (self._branches if at else self._prompts).append(_Segment(end, length, tree))
                end += length
        self._tokens = end
        self._contexts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        prompt_batches, branch_batches = _of_like_length(self._prompts), _of_like_length(self._branches)
        places = [self._padded(batch) for batch in (*prompt_batches, *branch_batches)]
        flat = np.concatenate([batch.flatten() for batch in places])
        self._shapes, self._places = [batch.shape for batch in places], self._tensor(flat)
        self._back = self._tensor(flat.argsort(kind="stable")[:end])
        state_of = {prompt.tree: at for at, prompt in enumerate(one for batch in prompt_batches for one in batch)}
        self._origins = [self._tensor([state_of[branch.tree] for branch in batch]) for batch in branch_batches]
        self.calls = 0

    def with_context(self, row: torch.Tensor, reach: int) -> tuple[torch.Tensor, torch.Tensor]:
        """For a causal convolution over `row`, which is 1 x tokens x channels.

        Puts before each segment the `reach` tokens that it follows, or zeros. Also returns where the row's own are now.
        """
        self.calls += 1
        if reach not in self._contexts:
            places, is_own = [], []
            for segment in sorted((*self._prompts, *self._branches)):
                prompt = self._prompts[segment.tree]
                before = np.arange(-reach, 0) + (0 if segment is prompt else prompt.length)
                places += [np.where(before < 0, self._tokens, prompt.start + before), _span(segment)]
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
        batches = [[piece[at].unflatten(0, shape) for piece in pieces] for at, shape in enumerate(self._shapes)]

        def run(batch: Sequence[torch.Tensor], state: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
            return rule(*batch[:3], g=batch[3], beta=batch[4], initial_state=state, output_final_state=state is None)

        results = [run(batch, None) for batch in batches[: len(batches) - len(self._origins)]]
        states = torch.cat([state for _, state in results])
        for batch, origins in zip(batches[len(results) :], self._origins, strict=True):
            results.append(run(batch, states.index_select(0, origins)))
        return torch.cat([output.flatten(0, 1) for output, _ in results]).index_select(0, self._back)[None]

    def _padded(self, batch: Sequence[_Segment]) -> np.ndarray:
        width = batch[0].length
        return np.stack([np.pad(_span(one), (0, width - one.length), constant_values=self._tokens) for one in batch])

    def _tensor(self, values: np.ndarray | list[int]) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self._device)


def _of_like_length(segments: Sequence[_Segment]) -> list[list[_Segment]]:
    """Batches in which at most half is padding, each with its longest first."""
    batches: list[list[_Segment]] = []
    for segment in sorted(segments, key=lambda segment: -segment.length):
        if not batches or batches[-1][0].length > max(2 * segment.length, _CHUNK):
            batches.append([])
        batches[-1].append(segment)
    return batches


def _span(segment: _Segment) -> np.ndarray:
    return np.arange(segment.start, segment.start + segment.length)


def _taken(row: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """The place after the last token stands for zeros."""
    return pad(row, (0, 0) * (row.ndim - 2) + (0, 1)).index_select(1, places)
