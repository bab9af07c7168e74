"""One training step, the same for every backend."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import TypeVar

import numpy as np
import torch

from gpu.trainers.protocol import Logprobs, Trainer
from grpo.algorithm.learning_rate import learning_rate
from grpo.algorithm.parity import checked_logprob_error, gap_limit
from grpo.algorithm.rollouts import Group
from grpo.errors import MicrobatchTooLarge, PermanentError
from grpo.planning.plan import Plan

Result = TypeVar("Result")

_MOST_GAPS = 2**21


def train_step(
    trainer: Trainer, shares: Sequence[Sequence[Group]], step: int, plan: Plan, is_stale: bool = False
) -> dict[str, float]:
    """`shares` has this rank's groups for each update."""
    recipe, ranks, (first, *later) = plan.recipe, trainer.ranks, shares
    lr, groups = learning_rate(recipe.optimizer, step, recipe.steps), [group for share in shares for group in share]

    def begin() -> tuple[Logprobs, Logprobs]:
        old = trainer.logprobs([group for share in later for group in share]) if later else {}
        seen = trainer.accumulate(first, None) or old
        return old, seen if any(ranks.each(bool(seen))) else trainer.logprobs(first[:1])

    old, seen = _within_memory(trainer, groups, begin)
    seen = seen if trainer.speaks_for_its_copy else {}
    own = np.concatenate([np.zeros(0), *((logprobs - c.logprobs)[c.loss_mask] for c, logprobs in seen.items())])
    gaps = np.concatenate(ranks.each(own[:: 1 + len(own) * ranks.size // _MOST_GAPS]))
    error = checked_logprob_error(gaps, gap_limit(recipe, plan.dtype, is_stale))
    updates = [trainer.apply(lr)]
    for share in later:
        _within_memory(trainer, groups, partial(trainer.accumulate, share, old))
        updates.append(trainer.apply(lr))
    trainer.discard()
    return _router_metrics(trainer) | {
        "loss": fmean(update.loss for update in updates),
        "kl": fmean(update.kl for update in updates),
        "clip_fraction": fmean(update.clip_fraction for update in updates),
        "grad_norm": fmean(update.grad_norm for update in updates),
        "lr": lr,
        "logprob_error": error,
        "microbatch_tokens": trainer.microbatch_tokens,
    }


def _router_metrics(trainer: Trainer) -> dict[str, float]:
    if trainer.routers is None:
        return {}
    differing, replayed = trainer.ranks.total(trainer.routers.take_counts()).tolist()
    return {"router_mismatch": differing / max(replayed, 1)}


def _within_memory(trainer: Trainer, groups: Sequence[Group], passes: Callable[[], Result]) -> Result:
    """Halves the micro-batch until the passes fit. The gradient does not depend on it."""
    longest = max(len(group.prompt_ids) + len(c.ids) for group in groups for c in group.completions) if groups else 1
    while True:
        try:
            return passes()
        except RuntimeError as error:
            # An out-of-memory error during autotuning comes wrapped in the compiler's own exception.
            if not isinstance(getattr(error, "inner_exception", error), torch.OutOfMemoryError):
                raise
            if trainer.microbatch_tokens <= longest:
                raise PermanentError(
                    f"The GPU is out of memory even for one sequence of {longest} tokens. Unless they are in force, "
                    "set `trainer.activation_checkpointing=true` and `trainer.optimizer_offload=true`. "
                    f"Else lower `rollout.max_new_tokens`. {error}"
                ) from None
            if trainer.ranks.size > 1:
                raise MicrobatchTooLarge(
                    f"{trainer.microbatch_tokens} tokens in a pass are too many. {error}"
                ) from None
        # Outside the handler, whose traceback holds the activations.
        gc.collect()
        trainer.discard()
        trainer.microbatch_tokens //= 2
