"""Attention over packed trees: a token sees its tree's prompt, and what came before it in its own branch."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from gpu.models.windows import window_mask, window_of
from gpu.trainers.tree_recurrence import TreeRecurrence
from grpo.algorithm.packing import Shapes

IMPLEMENTATION = "grpoflow_tree"
# Short branches share one SDPA call. Beyond this, the scores that its mask throws away cost more than a call.
_RUN_TOKENS = 128
# torch's own blocks overflow a GPU's shared memory for heads such as Gemma 4's 512 and DeepSeek's 192.
_SMALL_BLOCKS = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 16, "num_stages": 1, "num_warps": 4}
_SMALL_BLOCKS |= {f"bwd_BLOCK_{side}": 16 for side in ("M1", "N1", "M2", "N2")}


@dataclass(frozen=True)
class Run:
    """For SDPA: a piece of a prompt, or some of the branches behind it."""

    length: int
    context: int
    """How many of the prompt's tokens before it are attended to."""
    mask: torch.Tensor | None
    """Additive, over those and its own. None is plain causal attention."""
    is_prompt: bool


Mask = list[Run] | BlockMask


@dataclass(frozen=True)
class Trees:
    masks: dict[int | None, Mask]
    """For each size of window that the model has."""
    recurrence: TreeRecurrence | None = None


def runs_of(shapes: Shapes, window: int | None = None) -> list[Run]:
    runs = []
    for prompt, branches in shapes:
        piece = max(window, _RUN_TOKENS) if window else prompt
        for start in range(0, prompt, piece):
            length, context = min(piece, prompt - start), min(start, window - 1) if window else 0
            is_causal = not start and length <= (window or length)
            runs.append(Run(length, context, None if is_causal else _mask(context, [length], window), is_prompt=True))
        batches: list[list[int]] = []
        for branch in filter(None, branches):
            if not batches or sum(batches[-1]) + branch > _RUN_TOKENS:
                batches.append([])
            batches[-1].append(branch)
        context = min(prompt, window - 1) if window else prompt
        runs += [Run(sum(batch), context, _mask(context, batch, window), is_prompt=False) for batch in batches]
    return runs


def _mask(context: int, lengths: list[int], window: int | None) -> torch.Tensor:
    own = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool).tril() for length in lengths))
    mask = torch.zeros(len(own), context + len(own))
    mask[:, context:].masked_fill_(~own, -torch.inf)
    if window:
        positions = torch.cat([torch.arange(-context, 0), *map(torch.arange, lengths)])
        mask.masked_fill_(positions[context:, None] - positions >= window, -torch.inf)
    return mask


@functools.cache
def _compiled_flex_attention() -> Any:
    return torch.compile(flex_attention, dynamic=False)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    trees: Trees,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    output = attend(query, key, value, trees.masks[window_of(attention_mask)], scaling, softcap, s_aux)
    return output.transpose(1, 2).contiguous(), None


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: Mask,
    scale: float | None = None,
    cap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Each is rows x heads x tokens x size. A head's sink is one more score in its softmax, without a value."""
    if not isinstance(mask, BlockMask):
        # A CPU's fused attention is faster in fp32.
        return _attend_by_runs(query.float(), key.float(), value.float(), mask, scale, cap, sinks).to(query.dtype)
    # Flex attention is fused only when compiled, by itself or as part of a layer.
    flex: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex_attention()
    capped = (lambda score, *_: (score / cap).tanh() * cap) if cap else None
    options: dict[str, Any] = {"score_mod": capped, "block_mask": mask, "scale": scale, "enable_gqa": True}
    if (size := query.shape[-1]) > 128 and size != 256:
        options["kernel_options"] = _SMALL_BLOCKS
    output: torch.Tensor
    if sinks is None:
        output = flex(query, key, value, **options)
        return output
    output, extras = flex(query, key, value, return_aux=AuxRequest(lse=True), **options)
    return _with_sinks(output, extras.lse, sinks)


def _attend_by_runs(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    runs: list[Run],
    scale: float | None,
    cap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    outputs, lengths, prompt = [], [run.length for run in runs], list[torch.Tensor]()
    for run, q, k, v in zip(runs, *(t.split(lengths, dim=2) for t in (query, key, value)), strict=True):
        if run.context:
            k, v = (torch.cat([t[:, :, -run.context :], own], 2) for t, own in zip(prompt, (k, v), strict=True))
        if run.is_prompt:
            prompt = [k, v]
        if cap or sinks is not None:
            outputs.append(_unfused(q, k, v, run.mask, scale, cap, sinks))
        else:
            options = {"is_causal": run.mask is None, "scale": scale, "enable_gqa": True}
            outputs.append(scaled_dot_product_attention(q, k, v, run.mask, **options))  # type: ignore[arg-type]
    return torch.cat(outputs, dim=2)


def _unfused(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float | None,
    cap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    scores = (scores / cap).tanh() * cap if cap else scores
    scores = scores + (_mask(0, [query.shape[2]], None) if mask is None else mask)
    output = scores.softmax(-1) @ value
    return output if sinks is None else _with_sinks(output, scores.logsumexp(-1), sinks)


def _with_sinks(output: torch.Tensor, log_sums: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    return (output * (log_sums - sinks.float()[:, None]).sigmoid()[..., None]).to(output.dtype)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, window_mask)
