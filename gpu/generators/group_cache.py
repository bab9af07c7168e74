"""A KV cache that stores a group's prompt once for all its completions. It is in fp32, for a CPU."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "grpoflow_group"
_FIRST_ROOM = 32


@dataclass
class _Layer:
    """[keys, values] of the prompts, and of each row's own tokens. Shape: (prompts or rows, heads, tokens, size)."""

    prompts: list[torch.Tensor]
    own: list[torch.Tensor]


class GroupCache:
    def __init__(self, mask: torch.Tensor, copies: int) -> None:
        """`mask` is that of the prompts, which are padded on the left. Each has up to `copies` rows."""
        self._lengths, self._copies = mask.sum(1), copies
        self._padding = torch.zeros(mask.shape).masked_fill(mask == 0, -torch.inf)[:, None, None]
        self._prompt_of = torch.arange(len(mask))
        # One entry per attention call, not per module, since some models attend several times in one module.
        self._layers: list[_Layer] = []
        self._tokens = 0

    def keep(self, rows: torch.Tensor) -> None:
        """`rows` are in order, so a prompt's rows stay together."""
        self._prompt_of = self._prompt_of[rows]
        self._index_in_group = torch.arange(len(rows)) - torch.searchsorted(self._prompt_of, self._prompt_of)
        for layer in self._layers:
            layer.own = [cached[rows] for cached in layer.own]

    def next_positions(self) -> torch.Tensor:
        """Begins a pass over one more token in each row."""
        self._tokens, self._calls = self._tokens + 1, iter(self._layers)
        return self._lengths[self._prompt_of, None] + self._tokens - 1

    def attend(self, query: torch.Tensor, new: list[torch.Tensor], scale: float) -> torch.Tensor:
        if not self._tokens:
            self._layers.append(_Layer(new, [tensor[:, :, :0] for tensor in new]))
            return self._within_prompts(query, new, scale)
        layer, tokens = next(self._calls), self._tokens
        if tokens > layer.own[0].shape[2]:
            layer.own = [pad(cached, (0, 0, 0, max(tokens // 2, _FIRST_ROOM))) for cached in layer.own]
        (prompt_keys, prompt_values), (keys, values) = layer.prompts, (cached[:, :, :tokens] for cached in layer.own)
        keys[:, :, -1:], values[:, :, -1:] = new
        # Treat the query heads that share a KV head as query positions, so the KV cache need not be repeated.
        folded = query.reshape(len(query), keys.shape[1], -1, query.shape[-1]) * scale
        on_prompt = self._by_row(self._by_prompt(folded) @ prompt_keys.mT + self._padding)
        weights = torch.cat([on_prompt, folded @ keys.mT], -1).softmax(-1)
        output = self._by_row(self._by_prompt(weights[..., :-tokens]) @ prompt_values) + weights[..., -tokens:] @ values
        return output.reshape(*query.shape[:3], -1)

    def _within_prompts(self, query: torch.Tensor, new: list[torch.Tensor], scale: float) -> torch.Tensor:
        output = query.new_zeros((*query.shape[:3], new[1].shape[-1]))
        for at, length in enumerate(self._lengths.tolist()):
            q, k, v = (tensor[at : at + 1, :, -length:] for tensor in (query, *new))
            output[at, :, -length:] = scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
        return output

    def _by_prompt(self, by_row: torch.Tensor) -> torch.Tensor:
        rows, heads, fold, size = by_row.shape
        if rows == len(self._lengths) * self._copies:
            return by_row.unflatten(0, (-1, self._copies)).transpose(1, 2).flatten(2, 3)
        by_group = by_row.new_zeros((len(self._lengths), heads, self._copies, fold, size))
        by_group[self._prompt_of, :, self._index_in_group] = by_row
        return by_group.flatten(2, 3)

    def _by_row(self, by_prompt: torch.Tensor) -> torch.Tensor:
        by_group = by_prompt.unflatten(2, (self._copies, -1))
        if len(self._index_in_group) == len(self._lengths) * self._copies:
            return by_group.transpose(1, 2).flatten(0, 1)
        return by_group[self._prompt_of, :, self._index_in_group]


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
