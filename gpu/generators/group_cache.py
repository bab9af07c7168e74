"""A KV cache that stores a group's prompt once for all its completions, and that rows can join at any time.

It is in fp32, for a CPU.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "grpoflow_group"
_LEAST_GROWTH = 32


class Branch(NamedTuple):
    tokens: slice
    """Those that follow the prompt, in the pass that reads them. There may be none."""
    rows: slice
    """The rows that go on from there."""


class Prompt(NamedTuple):
    tokens: slice
    branches: list[Branch]


@dataclass
class _Layer:
    """[keys, values] of the prompts, and of each row's own tokens. Shape: (prompts or rows, heads, tokens, size)."""

    prompts: list[torch.Tensor] = field(default_factory=list)
    own: list[torch.Tensor] = field(default_factory=list)


class GroupCache:
    def __init__(self) -> None:
        self._prompt_lengths: list[int] = []
        # By row: where its prompt is kept, its place among that prompt's rows, and how many tokens of its own it has.
        self._slot = self._seat = self._lengths = torch.zeros(0, dtype=torch.long)
        # One entry per attention call, not per module, since some models attend several times in one module.
        self._layers: list[_Layer] = []
        self._reading: dict[int, Prompt] = {}
        self._calls = count()

    def __len__(self) -> int:
        return len(self._slot)

    def begin_reading(self, prompts: Sequence[Prompt]) -> None:
        """Begins a pass over new prompts and their branches, all in one row of tokens. Their rows come last."""
        taken = set(self._slot.tolist())
        self._reading = dict(zip((slot for slot in count() if slot not in taken), prompts, strict=False))
        self._prompt_lengths += [1] * (max(self._reading) + 1 - len(self._prompt_lengths))
        new: dict[int, tuple[int, int, int]] = {}
        for slot, prompt in self._reading.items():
            self._prompt_lengths[slot] = _size(prompt.tokens)
            own = [(row, _size(one.tokens)) for one in prompt.branches for row in range(one.rows.start, one.rows.stop)]
            new |= {row: (slot, seat, length) for seat, (row, length) in enumerate(own)}
        added = torch.tensor([new[row] for row in sorted(new)]).T
        self._slot, self._seat, self._lengths = torch.cat([self._by_rows(), added], 1)
        self._calls = count()

    def keep(self, rows: torch.Tensor) -> None:
        moved = (rows != torch.arange(len(rows))).nonzero()[:, 0]
        self._slot, self._seat, self._lengths = self._by_rows()[:, rows]
        for cached in (cached for layer in self._layers for cached in layer.own if len(moved)):
            cached[moved] = cached[rows[moved]]

    def next_positions(self) -> torch.Tensor:
        """Begins a pass over one more token in each row."""
        self._reading, self._calls, self._lengths = {}, count(), self._lengths + 1
        self._slots, self._seats, self._longest = (
            int(t.max()) for t in (self._slot + 1, self._seat + 1, self._lengths)
        )
        self._rows, prompts = torch.arange(len(self)), torch.tensor(self._prompt_lengths)[self._slot]
        self._is_in_order = torch.equal(self._slot * self._seats + self._seat, torch.arange(self._slots * self._seats))
        self._width = int(prompts.max())
        is_unused = [torch.arange(int(own.max())) >= own[:, None] for own in (prompts, self._lengths)]
        self._padding = torch.where(torch.cat(is_unused, 1), -torch.inf, 0.0)[:, None, None]
        self._latest = self._lengths - 1
        return (prompts + self._latest)[:, None]

    def attend(self, query: torch.Tensor, new: list[torch.Tensor], scale: float) -> torch.Tensor:
        if (call := next(self._calls)) == len(self._layers):
            self._layers.append(_Layer(*([tensor[:0, :, :0] for tensor in new] for _ in range(2))))
        layer = self._layers[call]
        return self._read(layer, query, new, scale) if self._reading else self._decode(layer, query, new, scale)

    def _decode(self, layer: _Layer, query: torch.Tensor, new: list[torch.Tensor], scale: float) -> torch.Tensor:
        tokens = self._longest
        if tokens > layer.own[0].shape[2]:
            layer.own = _grown(layer.own, 0, tokens + max(tokens // 2, _LEAST_GROWTH))
        prompt_keys, prompt_values = (cached[: self._slots, :, : self._width] for cached in layer.prompts)
        keys, values = (cached[: len(self), :, :tokens] for cached in layer.own)
        keys[self._rows, :, self._latest], values[self._rows, :, self._latest] = (tensor[:, :, 0] for tensor in new)
        # Treat the query heads that share a KV head as query positions, so the KV cache need not be repeated.
        folded = query.reshape(len(query), keys.shape[1], -1, query.shape[-1]) * scale
        on_prompt = self._by_row(self._by_prompt(folded) @ prompt_keys.mT)
        weights = torch.cat([on_prompt, folded @ keys.mT], -1).add_(self._padding).softmax(-1)
        output = self._by_row(self._by_prompt(weights[..., :-tokens]) @ prompt_values) + weights[..., -tokens:] @ values
        return output.reshape(*query.shape[:3], -1)

    def _read(self, layer: _Layer, query: torch.Tensor, new: list[torch.Tensor], scale: float) -> torch.Tensor:
        layer.prompts = _grown(layer.prompts, len(self._prompt_lengths), max(self._prompt_lengths))
        layer.own = _grown(layer.own, len(self), int(self._lengths.max()))
        output = query.new_zeros((*query.shape[:3], new[1].shape[-1]))
        for slot, (span, branches) in self._reading.items():
            keys, values = shared = [tensor[:, :, span] for tensor in new]
            output[:, :, span] = scaled_dot_product_attention(
                query[:, :, span], keys, values, is_causal=True, scale=scale, enable_gqa=True
            )
            for cached, tensor in zip(layer.prompts, shared, strict=True):
                cached[slot, :, : _size(span)] = tensor[0]
            for own, rows in (branch for branch in branches if _size(branch.tokens)):
                keys, values = (torch.cat([tensor[:, :, span], tensor[:, :, own]], 2) for tensor in new)
                visible = torch.ones(_size(own), keys.shape[2], dtype=torch.bool).tril(_size(span))
                output[:, :, own] = scaled_dot_product_attention(
                    query[:, :, own], keys, values, visible, scale=scale, enable_gqa=True
                )
                for cached, tensor in zip(layer.own, new, strict=True):
                    cached[rows, :, : _size(own)] = tensor[:, :, own]
        return output

    def _by_rows(self) -> torch.Tensor:
        return torch.stack([self._slot, self._seat, self._lengths])

    def _by_prompt(self, by_row: torch.Tensor) -> torch.Tensor:
        if self._is_in_order:
            return by_row.unflatten(0, (-1, self._seats)).transpose(1, 2).flatten(2, 3)
        _, heads, fold, size = by_row.shape
        by_group = by_row.new_zeros((self._slots, heads, self._seats, fold, size))
        by_group[self._slot, :, self._seat] = by_row
        return by_group.flatten(2, 3)

    def _by_row(self, by_prompt: torch.Tensor) -> torch.Tensor:
        by_group = by_prompt.unflatten(2, (self._seats, -1))
        return by_group.transpose(1, 2).flatten(0, 1) if self._is_in_order else by_group[self._slot, :, self._seat]


def _size(span: slice) -> int:
    return int(span.stop - span.start)


def _grown(tensors: list[torch.Tensor], rows: int, tokens: int) -> list[torch.Tensor]:
    more_rows, more_tokens = max(rows - len(tensors[0]), 0), max(tokens - tensors[0].shape[2], 0)
    return (
        [pad(t, (0, 0, 0, more_tokens, 0, 0, 0, more_rows)) for t in tensors] if more_rows or more_tokens else tensors
    )


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    group_cache: GroupCache,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    new = [key.float().contiguous(), value.float().contiguous()]
    output = group_cache.attend(query.float(), new, scaling or query.shape[-1] ** -0.5)
    return output.transpose(1, 2).to(query.dtype).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
