"""Megatron's own layers, with norms and attention in plain torch in place of Transformer Engine's."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm.gated_delta_net.common import GatedDeltaNetSubmodules, tensor_a2a_cp2hp, tensor_a2a_hp2cp
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from gpu.generators.decode_attention import attend_from_one_token
from gpu.models.megatron.delta_net import DeltaNet
from gpu.models.megatron.families import Blueprint
from gpu.trainers.tree_attention import Mask, Trees, attend


@dataclass
class TrainingPass(PackedSeqParams):
    """Carries the packed trees to every attention layer, as Megatron's `packed_seq_params`."""

    trees: Trees | None = None
    experts: torch.Tensor | None = None
    """With router replay: the generator's, for the tokens that this rank routes."""


class _Norm(torch.nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, less_one: bool | None = None) -> None:
        super().__init__()
        self._eps, self._less_one = eps, config.layernorm_zero_centered_gamma if less_one is None else less_one
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        # With this, Megatron sums its gradient over the ranks that split the tokens.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._less_one:  # In bfloat16, adding one would round most of the weight away.
            return rms_norm(hidden.float(), self.weight.shape, self.weight.float() + 1, self._eps).to(hidden.dtype)
        return rms_norm(hidden, self.weight.shape, self.weight, self._eps)


class _Attention(torch.nn.Module):
    """Takes (tokens, rows, heads, size) and returns (tokens, rows, heads * size)."""

    def __init__(self, window: int | None, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._window, self._context = window, pg_collection.cp

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        visible: torch.Tensor | None,
        packed_seq_params: TrainingPass | None = None,
        **_: Any,
    ) -> torch.Tensor:
        if packed_seq_params is None:
            return _attend(query, key, value, self._within_window(visible, len(query), len(key), key.device), None)
        assert packed_seq_params.trees
        mask = packed_seq_params.trees.masks[self._window]
        if (ranks := self._context.size()) == 1:
            return _attend(query, key, value, None, mask)
        # Ulysses-style context parallelism: each rank gets all tokens of some heads, so any mask works.
        copies = math.lcm(key.shape[2], ranks) // key.shape[2]
        query, key, value = (
            tensor_a2a_cp2hp(part.flatten(2), 0, -1, self._context).unflatten(2, (-1, part.shape[-1]))
            for part in (query, key.repeat_interleave(copies, 2), value.repeat_interleave(copies, 2))
        )
        output: torch.Tensor = tensor_a2a_hp2cp(_attend(query, key, value, None, mask), 0, -1, self._context)
        return output

    def _within_window(
        self, visible: torch.Tensor | None, queries: int, keys: int, device: torch.device
    ) -> torch.Tensor | None:
        if self._window is None:
            return visible
        band = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
        band = band.triu(keys - queries - self._window + 1)
        return band if visible is None else visible & band


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, visible: torch.Tensor | None, trees: Mask | None
) -> torch.Tensor:
    query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
    if trees is not None:
        output = attend(query, key, value, trees)
    elif visible is not None and query.shape[2] == 1:
        output = attend_from_one_token(query, key, value, visible)
    else:
        if visible is not None or query.dtype == torch.float32:
            # With a mask or in fp32, CUDA's only GQA kernel needs quadratic memory. So repeat the KV heads.
            key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
        output = scaled_dot_product_attention(query, key, value, visible, is_causal=visible is None, enable_gqa=True)
    return output.permute(2, 0, 1, 3).flatten(2).contiguous()


def stage_layers(config: TransformerConfig, blueprint: Blueprint) -> TransformerBlockSubmodules:
    """The layer specs of this rank's pipeline stage."""
    first, specs = get_transformer_layer_offset(config), []
    for at in range(first, first + get_num_layers_to_build(config)):
        experts = config.num_moe_experts if blueprint.sparse[at] else None
        spec = get_gpt_layer_local_spec(num_experts=experts, moe_grouped_gemm=False, normalization="RMSNorm")
        layer, attention = spec.submodules, spec.submodules.self_attention.submodules
        layer.input_layernorm = layer.pre_mlp_layernorm = _Norm
        attention.core_attention = partial(_Attention, window=blueprint.windows[at])
        attention.q_layernorm = attention.k_layernorm = _Norm if config.qk_layernorm else None
        if blueprint.recurrent[at]:
            out_norm = ModuleSpec(_Norm, params={"less_one": False})
            parts = GatedDeltaNetSubmodules(ColumnParallelLinear, out_norm, RowParallelLinear)
            layer.self_attention = ModuleSpec(DeltaNet, submodules=parts)
        specs.append(spec)
    return TransformerBlockSubmodules(layer_specs=specs, layer_norm=_Norm)
