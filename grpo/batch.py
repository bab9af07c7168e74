"""Which of a step's groups are trained on, and in which update. With dynamic sampling, a step has several rounds."""

from collections.abc import Sequence
from dataclasses import replace

from grpo.advantages import deviation
from grpo.recipe import Recipe
from grpo.rollouts import Group


def rounds_in(groups: Sequence[Group]) -> int:
    return groups[-1].id.round + 1 if groups else 0


def wants_another_round(groups: Sequence[Group], recipe: Recipe) -> bool:
    """Of scored groups."""
    useful = sum(group.has_spread(recipe.algorithm.spread_of) for group in groups)
    return useful < recipe.rollout.prompts and rounds_in(groups) < recipe.algorithm.method.rounds


def training_batch(groups: Sequence[Group], recipe: Recipe) -> list[Group]:
    """The first groups whose rewards differ. If the rounds ran out before there were enough, others fill the batch."""
    by_use = sorted(groups, key=lambda group: not group.has_spread(recipe.algorithm.spread_of))
    chosen = sorted(by_use[: recipe.rollout.prompts], key=lambda group: group.id)
    spread = deviation([reward for group in chosen for reward in group.rewards()])
    return [replace(group, batch_deviation=spread) for group in chosen]


def update_shares(batch: Sequence[Group], updates: int) -> list[list[Group]]:
    """By place in the batch, which is the slot unless dynamic sampling has replaced groups."""
    return [list(batch[share::updates]) for share in range(updates)]
