"""Chooses the trainer's settings that the recipe leaves unset, so that training fits the GPU at the least cost."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from grpo.config.recipe import Trainer
from grpo.planning.memory import Fit, Workload

_MOST_TOKENS = 16384
# Smaller micro-batches underuse the GPU. Activation checkpointing is then the cheaper way to save memory.
_FEWEST_EFFICIENT_TOKENS = 2048
_FEWEST_TOKENS = 512
# The allocator loses some to gaps between its blocks, and the estimate may be low.
_USABLE_SHARE = 0.92


def unhindered_fit(settings: Trainer) -> Fit:
    """The settings to use when GPU memory is no constraint."""
    tokens = settings.microbatch_tokens or _MOST_TOKENS
    return Fit(tokens, bool(settings.activation_checkpointing), bool(settings.optimizer_offload))


def fits_within(workload: Workload, free_bytes: int) -> list[Fit]:
    """The settings that fit, fastest first. Their micro-batch may be smaller than the one that the recipe sets."""
    return [fit for fit in _candidates(workload) if workload.memory(fit).peak <= _USABLE_SHARE * free_bytes]


def fits_to_try(workload: Workload, free_bytes: int) -> list[Fit]:
    """If nothing fits, the leanest settings are still tried, as the estimate assumes the longest sequences."""
    fits = fits_within(workload, free_bytes) or [*_candidates(workload)][-1:]
    # A micro-batch that the recipe sets is kept. The trainer halves it if it is too large.
    given = workload.recipe.trainer.microbatch_tokens
    return [replace(fit, microbatch_tokens=given or fit.microbatch_tokens) for fit in fits]


def _candidates(workload: Workload) -> Iterator[Fit]:
    settings = workload.recipe.trainer
    sizes = [unhindered_fit(settings).microbatch_tokens]
    # Once a pass is a single sequence, a smaller micro-batch cannot shorten it.
    while sizes[-1] > workload.longest_sequence and sizes[-1] // 2 >= _FEWEST_EFFICIENT_TOKENS:
        sizes.append(sizes[-1] // 2)
    has_own_recomputation = any(key.startswith("recompute") for key in settings.megatron.overrides)
    offloads = _choices(settings.optimizer_offload, settings.backend == "fsdp")
    recomputes = _choices(settings.activation_checkpointing, not has_own_recomputation)
    for offload, recompute, tokens in product(offloads, recomputes, sizes):
        yield Fit(tokens, recompute, offload)
    while tokens > max(workload.longest_sequence, _FEWEST_TOKENS):
        tokens //= 2
        yield Fit(tokens, recompute, offload)


def _choices(given: bool | None, is_possible: bool) -> list[bool]:
    return [False, True] if given is None and is_possible else [bool(given)]
