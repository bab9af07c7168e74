"""Attention over packed trees: a token sees its tree's prompt, and what came before it in its own branch."""

import functools
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from grpo.algorithm.packing import Shapes

IMPLEMENTATION = "grpoflow_tree"
# Short branches share one SDPA call. Beyond this, the scores that its mask throws away cost more than a call.
_RUN_TOKENS = 128


@dataclass(frozen=True)
class Runs:
    """For SDPA: the row cut into prompts, and runs of the branches behind each."""

    lengths: list[int]
    masks: list[torch.Tensor | None]
    """None for a prompt."""


Trees = Runs | BlockMask


def runs_of(shapes: Shapes) -> Runs:
    runs = Runs([], [])
    for prompt, branches in shapes:
        runs.lengths.append(prompt)
        runs.masks.append(None)
        batches: list[list[int]] = []
        for branch in filter(None, branches):
            if not batches or sum(batches[-1]) + branch > _RUN_TOKENS:
                batches.append([])
            batches[-1].append(branch)
        for batch in batches:
            own = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool).tril() for length in batch))
            mask = torch.zeros(len(own), prompt + len(own))
            mask[:, prompt:].masked_fill_(~own, -torch.inf)
            runs.lengths.append(len(own))
            runs.masks.append(mask)
    return runs


@functools.cache
def _compiled_flex_attention() -> Any:
    return torch.compile(flex_attention, dynamic=False)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    trees: Trees,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return attend(query, key, value, trees, scaling).transpose(1, 2).contiguous(), None


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, trees: Trees, scale: float | None = None
) -> torch.Tensor:
    """Each is rows x heads x tokens x size."""
    if not isinstance(trees, BlockMask):
        # A CPU's fused attention is faster in fp32.
        return _attend_by_runs(query.float(), key.float(), value.float(), trees, scale).to(query.dtype)
    # Flex attention is fused only when compiled, by itself or as part of a layer.
    flex = flex_attention if torch.compiler.is_compiling() else _compiled_flex_attention()
    return cast(torch.Tensor, flex(query, key, value, block_mask=trees, scale=scale, enable_gqa=True))


def _attend_by_runs(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, runs: Runs, scale: float | None
) -> torch.Tensor:
    outputs = []
    for q, k, v, mask in zip(*(t.split(runs.lengths, dim=2) for t in (query, key, value)), runs.masks, strict=True):
        if mask is None:
            prompt_k, prompt_v = k, v
        else:
            k, v = torch.cat([prompt_k, k], dim=2), torch.cat([prompt_v, v], dim=2)
        outputs.append(
            scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        )
    return torch.cat(outputs, dim=2)


AttentionInterface.register(IMPLEMENTATION, _attend)
