"""One training step, the same for every backend."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import TypeVar

import numpy as np
import torch

from gpu.trainers.protocol import Logprobs, Trainer
from grpo.batch import update_shares
from grpo.errors import LastingFault
from grpo.parity import checked_logprob_error, gap_limit
from grpo.plan import Plan
from grpo.rollouts import Group
from grpo.schedule import learning_rate

Result = TypeVar("Result")


def train_step(trainer: Trainer, groups: Sequence[Group], step: int, plan: Plan) -> dict[str, float]:
    recipe = plan.recipe
    lr = learning_rate(recipe.optimizer, step, recipe.steps)
    first, *later = update_shares(groups, recipe.algorithm.updates)

    def begin() -> tuple[Logprobs, Logprobs]:
        old = trainer.logprobs([group for share in later for group in share])
        return old, trainer.accumulate(first) or old or trainer.logprobs(first[:1])

    old, seen = _within_memory(trainer, groups, begin)
    gaps = np.concatenate([(logprobs - c.logprobs)[c.loss_mask] for c, logprobs in seen.items()])
    error = checked_logprob_error(gaps, gap_limit(recipe, plan.dtype))
    updates = [trainer.apply(lr)]
    for share in later:
        _within_memory(trainer, groups, partial(trainer.accumulate, share, old))
        updates.append(trainer.apply(lr))
    trainer.discard()
    return {
        "loss": fmean(update.loss for update in updates),
        "kl": fmean(update.kl for update in updates),
        "clip_fraction": fmean(update.clip_fraction for update in updates),
        "grad_norm": fmean(update.grad_norm for update in updates),
        "lr": lr,
        "logprob_error": error,
        "microbatch_tokens": trainer.microbatch_tokens,
    }


def _within_memory(trainer: Trainer, groups: Sequence[Group], passes: Callable[[], Result]) -> Result:
    """Halves the micro-batch until the passes fit. The gradient does not depend on it."""
    longest = max(len(group.prompt_ids) + len(c.ids) for group in groups for c in group.completions)
    while True:
        try:
            return passes()
        except torch.OutOfMemoryError as error:
            if trainer.microbatch_tokens <= longest:
                raise LastingFault(
                    f"The GPU is out of memory even for one sequence of {longest} tokens. Set "
                    f"`trainer.activation_checkpointing=true` or `trainer.optimizer_offload=true`. {error}"
                ) from None
        # Outside the handler, whose traceback holds the activations.
        gc.collect()
        trainer.discard()
        trainer.microbatch_tokens //= 2
