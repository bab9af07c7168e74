"""Megatron's Gated DeltaNet layer, over packed trees and in decoding. All use of that layer's internals is here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet
from torch.nn.functional import pad

from gpu.trainers.tree_recurrence import TreeRecurrence

Tensors = tuple[torch.Tensor, ...]


@dataclass
class _State:
    """What a layer remembers of each row."""

    recent: torch.Tensor
    """The last projected tokens, which the convolution reaches back to."""
    memory: torch.Tensor


class DecodingCache(StaticInferenceContext):
    """Megatron's static cache holds only keys and values."""

    def __init__(self, rows: int, tokens: int) -> None:
        super().__init__(rows, tokens)
        self.states: dict[int, _State] = {}

    def keep(self, rows: torch.Tensor, length: int) -> None:
        for layer in self.key_value_memory_dict.values():
            for cache in layer:
                cache[:length, : len(rows)] = cache[:length, rows]
        self.states = {at: _State(state.recent[:, rows], state.memory[rows]) for at, state in self.states.items()}


class DeltaNet(GatedDeltaNet):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._recurrence: TreeRecurrence | None = None
        self.kernel = self.gated_delta_rule
        # Past torch, for which Transformer Engine's kernel is a submodule of that name.
        object.__setattr__(self, "gated_delta_rule", self._delta_rule)

    def forward(
        self, hidden_states: torch.Tensor, attention_mask: Any, inference_context: Any = None, **options: Any
    ) -> Any:
        if inference_context is None:
            return super().forward(hidden_states, attention_mask, **options)
        is_token = attention_mask[:, 0, -1, -len(hidden_states) :]
        # Padding becomes zeros, which leave the state empty.
        return self._decode(hidden_states * is_token.T[..., None], inference_context.states)

    def forward_pre_attn_and_core_attn(self, *arguments: Any, packed_seq_params: Any = None, **options: Any) -> Any:
        """Recomputation comes through here too, with its own pass's trees."""
        self._recurrence = packed_seq_params.trees.recurrence if packed_seq_params else None
        return super().forward_pre_attn_and_core_attn(*arguments, packed_seq_params=packed_seq_params, **options)

    def pre_gated_delta_rule(self, projected: torch.Tensor, batch: int, _length: int, *rest: Any) -> Tensors:
        usual = super().pre_gated_delta_rule
        return self._convolved(lambda tokens: usual(tokens, batch, len(tokens), *rest), projected)

    def _fused_streamed_pre_gated_delta_rule(self, projected: torch.Tensor, **options: Any) -> Tensors:
        return self._convolved(partial(super()._fused_streamed_pre_gated_delta_rule, **options), projected)

    def _convolved(self, usual: Callable[[torch.Tensor], Tensors], projected: torch.Tensor) -> Tensors:
        """Takes tokens x rows x channels, and gives the kernel's inputs as rows x tokens x ..."""
        if self._recurrence is None:
            return usual(projected)
        extended, own = self._recurrence.with_context(projected.transpose(0, 1), self.conv_kernel_dim - 1)
        return tuple(part.index_select(1, own) for part in usual(extended.transpose(0, 1)))

    def _delta_rule(self, **given: Any) -> Any:
        if self._recurrence is None:
            return self.kernel(**given)
        return self._recurrence.scan(self.kernel, *(given[name] for name in ("q", "k", "v", "g", "beta"))), None

    def _decode(self, hidden: torch.Tensor, states: dict[int, _State]) -> Any:
        (length, rows, _), reach, state = hidden.shape, self.conv_kernel_dim - 1, states.get(self.layer_number)
        projected, _ = self.in_proj(hidden)
        projected = torch.cat([state.recent, projected]) if state else pad(projected, (0, 0, 0, 0, reach, 0))
        prepared = super().pre_gated_delta_rule(projected, rows, len(projected), 1, None)
        query, key, value, gate, beta, decay = (part[:, reach:].contiguous() for part in prepared)
        if state:
            output, memory = _one_token(
                state.memory, *(part[:, 0].float() for part in (query, key, value, decay, beta))
            )
        else:
            output, memory = self.kernel(query, key, value, g=decay, beta=beta, output_final_state=True)
        states[self.layer_number] = _State(projected[-reach:].clone(), memory)
        normed = self._apply_gated_norm(output.to(hidden.dtype), gate).reshape(rows, length, -1)
        return self.out_proj(normed.transpose(0, 1).contiguous())


def _one_token(
    memory: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The delta rule for one token of each row. The kernels would pad it to a whole chunk."""
    memory = memory * log_decay.exp()[..., None, None]
    correction = (value - torch.einsum("rhk,rhkv->rhv", key, memory)) * beta[..., None]
    memory += key[..., None] * correction[..., None, :]
    return torch.einsum("rhk,rhkv->rhv", query * query.shape[-1] ** -0.5, memory)[:, None], memory
