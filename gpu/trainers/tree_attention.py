"""Attention over packed trees: a token sees itself, and the tokens that it follows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from gpu.models.windows import window_mask, window_of
from gpu.trainers.tree_recurrence import TreeRecurrence
from grpo.algorithm.packing import Segment

IMPLEMENTATION = "grpoflow_tree"
# Short branches share one SDPA call. Beyond this, the scores that its mask throws away cost more than a call.
_RUN_TOKENS = 128
# torch's own blocks overflow a GPU's shared memory for heads such as Gemma 4's 512 and DeepSeek's 192.
_SMALL_BLOCKS = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 16, "num_stages": 1, "num_warps": 4}
_SMALL_BLOCKS |= {f"bwd_BLOCK_{side}": 16 for side in ("M1", "N1", "M2", "N2")}


@dataclass(frozen=True)
class Run:
    """For SDPA: a piece of a segment, or several short leaves with one parent."""

    length: int
    context: int
    """How many of the tokens that it follows are attended to."""
    mask: torch.Tensor | None
    """Additive, over those and its own. None is plain causal attention."""
    follows: int | None
    """The index of the run that ends with those."""


Mask = list[Run] | BlockMask


@dataclass(frozen=True)
class Trees:
    masks: dict[int | None, Mask]
    """For each size of window that the model has."""
    recurrence: TreeRecurrence | None = None


def runs_of(segments: Sequence[Segment], window: int | None = None) -> list[Run]:
    def context_at(position: int) -> int:
        return min(position, window - 1) if window else position

    runs: list[Run] = []
    last_runs: dict[int | None, int | None] = {None: None}
    continued, leaves = {segment.parent for segment in segments}, list[int]()
    for at, (_, length, parent, position) in enumerate(segments):
        follows = last_runs[parent]
        if parent is not None and at not in continued:
            if leaves and runs[-1].follows == follows and sum(leaves) + length <= _RUN_TOKENS:
                runs.pop()
            else:
                leaves = []
            leaves.append(length)
            runs.append(Run(sum(leaves), context_at(position), _mask(context_at(position), leaves, window), follows))
            continue
        piece, leaves = max(window, _RUN_TOKENS) if window else length, []
        for start in range(0, length, piece):
            size, context = min(piece, length - start), context_at(position + start)
            is_causal = not context and size <= (window or size)
            runs.append(Run(size, context, None if is_causal else _mask(context, [size], window), follows))
            follows = last_runs[at] = len(runs) - 1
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
    outputs, lengths, seen = [], [run.length for run in runs], dict[int, tuple[torch.Tensor, torch.Tensor]]()
    continued, pieces = {run.follows for run in runs}, (t.split(lengths, dim=2) for t in (query, key, value))
    for at, (run, q, k, v) in enumerate(zip(runs, *pieces, strict=True)):
        if run.context and run.follows is not None:
            pairs = zip(seen[run.follows], (k, v), strict=True)
            k, v = (torch.cat([before[:, :, -run.context :], own], 2) for before, own in pairs)
        if at in continued:
            seen[at] = k, v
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
