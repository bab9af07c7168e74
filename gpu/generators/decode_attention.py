"""SDPA for decoding one token. transformers' own would copy the KV cache for each query head of a GQA group."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

IMPLEMENTATION = "grpoflow_decode"


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: Any,
) -> Any:
    if query.shape[2] > 1:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return attend_from_one_token(query, key, value, attention_mask, options.get("scaling")).transpose(1, 2), None


def attend_from_one_token(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None = None
) -> torch.Tensor:
    rows, heads, _, size = query.shape
    # Treat the query heads that share a KV head as query positions, so the KV cache need not be repeated.
    folded = query.reshape(rows, key.shape[1], -1, size)
    output = torch.nn.functional.scaled_dot_product_attention(folded, key, value, mask, scale=scale)
    return output.reshape(rows, heads, 1, -1)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
