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
from grpo.algorithm.parity import gap_metrics
from grpo.algorithm.rollouts import Completion, Group
from grpo.errors import MicrobatchTooLarge, PermanentError, UnsoundStep
from grpo.planning.plan import Plan

Result = TypeVar("Result")

_MOST_GAPS = 2**21


def train_step(trainer: Trainer, shares: Sequence[Sequence[Group]], step: int, plan: Plan) -> dict[str, float]:
    """`shares` has this rank's groups for each update."""
    recipe, ranks, (first, *later) = plan.recipe, trainer.ranks, shares
    lr, groups = learning_rate(recipe.optimizer, step, recipe.steps), [group for share in shares for group in share]

    def begin() -> tuple[Logprobs, Logprobs]:
        old = trainer.logprobs([group for share in later for group in share]) if later else {}
        seen = trainer.accumulate(first, None) or old
        return old, seen if any(ranks.each(bool(seen))) else trainer.logprobs(first[:1])

    old, seen = _within_memory(trainer, groups, begin)
    seen = seen if trainer.speaks_for_its_copy else {}
    own = [np.stack([found - c.logprobs, _ages(c, step, plan)])[:, c.loss_mask] for c, found in seen.items()]
    both = np.concatenate([np.zeros((2, 0), np.float32), *own], 1)
    gaps, ages = np.concatenate(ranks.each(both[:, :: 1 + both.shape[1] * ranks.size // _MOST_GAPS]), 1)
    measured = gap_metrics(gaps, ages, recipe, plan.dtype) | _age_metrics(trainer, groups, step, plan)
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
        **measured,
        "microbatch_tokens": trainer.microbatch_tokens,
    }


def _ages(completion: Completion, step: int, plan: Plan) -> np.ndarray:
    """For each token: by how many versions the policy that sampled it is behind the one that is now trained."""
    if completion.versions is None or not plan.recipe.rollout.staleness:
        return np.zeros(len(completion.ids), np.float32)
    return (step - 1 - completion.versions).astype(np.float32)


def _age_metrics(trainer: Trainer, groups: Sequence[Group], step: int, plan: Plan) -> dict[str, float]:
    if not (limit := plan.recipe.rollout.staleness):
        return {}
    ages = [_ages(c, step, plan)[c.loss_mask] for group in groups for c in group.completions]
    own = np.concatenate([np.zeros(0), *ages * trainer.speaks_for_its_copy])
    sums = np.array(trainer.ranks.each((own.sum(), len(own), own.max(initial=0))))
    if (oldest := int(sums[:, 2].max())) > limit:
        raise UnsoundStep(f"A token is {oldest} versions old, and `rollout.staleness` is {limit}.")
    return {"age/mean": float(sums[:, 0].sum() / max(sums[:, 1].sum(), 1)), "age/max": oldest}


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
