"""One training step, the same for every backend."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from gpu.trainers.accumulation import Accumulation, within_memory
from gpu.trainers.protocol import Logprobs, Trainer
from grpo.algorithm.learning_rate import learning_rate
from grpo.algorithm.parity import gap_metrics
from grpo.algorithm.rollouts import Completion, Group
from grpo.errors import UnsoundStep
from grpo.planning.plan import Plan

_MOST_GAPS = 2**21


def train_step(
    trainer: Trainer, shares: Sequence[Sequence[Group]], step: int, plan: Plan, begun: Accumulation | None = None
) -> dict[str, float]:
    """`shares` has this rank's groups for each update, without those that the first has `begun` with."""
    recipe, (first, *later) = plan.recipe, shares
    lr, accumulation = learning_rate(recipe.optimizer, step, recipe.steps), begun or Accumulation(trainer)
    rest, repeats = [group for share in later for group in share], [*shares] * (recipe.algorithm.passes - 1)
    off_policy = [*first, *rest] if repeats else rest
    old = within_memory(trainer, off_policy, lambda: trainer.logprobs(off_policy)) if later or repeats else {}
    accumulation.add(first)
    measured = {}
    if not recipe.algorithm.is_supervised:
        seen = accumulation.logprobs or old
        if not any(
            trainer.ranks.each(bool(seen))
        ):  # No group has a gradient, and the generator is checked all the same.
            seen = within_memory(trainer, first, lambda: trainer.logprobs(first[:1]))
        measured = _compared_with_generator(trainer, [*accumulation.groups, *rest], seen, step, plan)
    updates = [trainer.apply(lr)]
    for share in (*later, *repeats):
        Accumulation(trainer).add(share, old)
        updates.append(trainer.apply(lr))
    trainer.discard()
    return _router_metrics(trainer) | {
        "loss": fmean(update.loss for update in updates),
        "kl": fmean(update.kl for update in updates),
        "clip_fraction": fmean(update.clip_fraction for update in updates),
        "grad_norm": fmean(update.grad_norm for update in updates),
        **({"entropy/exact": fmean(update.entropy for update in updates)} if recipe.algorithm.entropy_bonus else {}),
        "lr": lr,
        **measured,
        "microbatch_tokens": trainer.microbatch_tokens,
    }


def _compared_with_generator(
    trainer: Trainer, groups: Sequence[Group], seen: Logprobs, step: int, plan: Plan
) -> dict[str, float]:
    """Raises if the log-probabilities that the trainer has `seen` are too far from the generator's."""
    ranks, (groups, seen) = trainer.ranks, (groups, seen) if trainer.speaks_for_its_copy else ([], {})
    ages = {c: _ages(c, step, plan) for group in groups for c in group.completions}
    own = [np.stack([found - c.logprobs, ages[c]])[:, c.loss_mask] for c, found in seen.items()]
    both = np.concatenate([np.zeros((2, 0), np.float32), *own], 1)
    gaps, their_ages = np.concatenate(ranks.each(both[:, :: 1 + both.shape[1] * ranks.size // _MOST_GAPS]), 1)
    return gap_metrics(gaps, their_ages, plan.recipe, plan.dtype) | _age_metrics(trainer, ages, plan)


def _ages(completion: Completion, step: int, plan: Plan) -> np.ndarray:
    """For each token: by how many versions the policy that sampled it is behind the one that is now trained."""
    if completion.versions is None or not plan.recipe.rollout.staleness:
        return np.zeros(len(completion.ids), np.float32)
    return (step - 1 - completion.versions).astype(np.float32)


def _age_metrics(trainer: Trainer, ages: Mapping[Completion, np.ndarray], plan: Plan) -> dict[str, float]:
    if not (limit := plan.recipe.rollout.staleness):
        return {}
    own = np.concatenate([np.zeros(0), *(values[c.loss_mask] for c, values in ages.items())])
    sums = np.array(trainer.ranks.each((own.sum(), len(own), own.max(initial=0))))
    if (oldest := int(sums[:, 2].max())) > limit:
        raise UnsoundStep(f"A token is {oldest} versions old, and `rollout.staleness` is {limit}.")
    return {"age/mean": float(sums[:, 0].sum() / max(sums[:, 1].sum(), 1)), "age/max": oldest}


def _router_metrics(trainer: Trainer) -> dict[str, float]:
    if trainer.routers is None:
        return {}
    differing, replayed = trainer.ranks.total(trainer.routers.take_counts()).tolist()
    return {"router_mismatch": differing / max(replayed, 1)}
