"""Chooses the trainer's settings that the recipe leaves unset, so that training fits the GPU at the least cost."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from grpo.memory import Fit, Workload
from grpo.recipe import Trainer

_MOST_TOKENS = 16384
# Smaller passes leave a GPU idle, and computing each layer twice is then the cheaper way to save memory.
_FEWEST_EFFICIENT_TOKENS = 2048
# The allocator loses some to gaps between its blocks, and the estimate may be low.
_USABLE_SHARE = 0.92


def unhindered_fit(settings: Trainer) -> Fit:
    """Where there is no GPU to run short of."""
    tokens = settings.microbatch_tokens or _MOST_TOKENS
    return Fit(tokens, bool(settings.activation_checkpointing), bool(settings.optimizer_offload))


def fits_within(workload: Workload, free_bytes: int) -> list[Fit]:
    """The fastest first. A micro-batch that the recipe sets is kept, as the trainer halves one that is too large."""
    fitting = [fit for fit in _candidates(workload) if workload.memory(fit).peak <= _USABLE_SHARE * free_bytes]
    given = workload.recipe.trainer.microbatch_tokens
    return [replace(fit, microbatch_tokens=given) for fit in fitting] if given else fitting


def leanest_fit(workload: Workload) -> Fit:
    *_, fit = _candidates(workload)
    return replace(fit, microbatch_tokens=workload.recipe.trainer.microbatch_tokens or fit.microbatch_tokens)


def _candidates(workload: Workload) -> Iterator[Fit]:
    settings = workload.recipe.trainer
    sizes = [unhindered_fit(settings).microbatch_tokens]
    while sizes[-1] // 2 >= max(workload.longest_sequence, _FEWEST_EFFICIENT_TOKENS):
        sizes.append(sizes[-1] // 2)
    has_own_recomputation = any(key.startswith("recompute") for key in settings.megatron.overrides)
    offloads = _choices(settings.optimizer_offload, settings.backend == "fsdp")
    recomputes = _choices(settings.activation_checkpointing, not has_own_recomputation)
    for offload, recompute, tokens in product(offloads, recomputes, sizes):
        yield Fit(tokens, recompute, offload)
    while (tokens := tokens // 2) >= workload.longest_sequence:
        yield Fit(tokens, recompute, offload)


def _choices(given: bool | None, is_possible: bool) -> list[bool]:
    return [False, True] if given is None and is_possible else [bool(given)]
