"""Which completions an update learns from, and how much each token counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grpo.algorithm.advantages import advantages
from grpo.algorithm.custom import CustomAdvantage
from grpo.algorithm.packing import Tree, tree_of
from grpo.algorithm.rollouts import Completion, Group
from grpo.config.recipe import Recipe


@dataclass(frozen=True)
class Objective:
    trees: list[Tree]
    """Only the completions whose gradient can differ from zero."""
    advantages: dict[Completion, float]
    weights: dict[Completion, np.ndarray]
    divisor: float
    """What the summed loss is divided by. Like `tokens`, it counts the completions left out of `trees` too."""
    tokens: int


_NOTHING = Completion(np.zeros(1, np.int32), np.zeros(1, np.float32), np.ones(1, bool), "", False)
IDLE = Objective([Tree(np.zeros(1, np.int32), (_NOTHING,))], {_NOTHING: 0.0}, {_NOTHING: np.zeros(1, np.float32)}, 0, 0)
"""A dummy batch of one zero-weight token, for a rank that must join a pass but has no work left."""


def objective_of(groups: Sequence[Group], recipe: Recipe, custom: CustomAdvantage | None = None) -> Objective:
    algorithm, method = recipe.algorithm, recipe.algorithm.method
    trees, signal, weights, divisor, all_tokens = [], {}, {}, 0.0, 0
    for group in groups:
        for completion, advantage in zip(group.completions, _advantages(group, recipe, custom), strict=True):
            tokens = int(completion.loss_mask.sum())
            if advantage is None or not tokens or (algorithm.mask_truncated and completion.truncated):
                continue
            divisor += {"sequence": 1, "token": tokens, "constant": recipe.rollout.max_new_tokens}[method.aggregation]
            all_tokens += tokens
            if advantage or recipe.trains_without_advantage:
                signal[completion] = advantage
                weight = 1 / tokens if method.aggregation == "sequence" else 1
                weights[completion] = completion.loss_mask * np.float32(weight)
        if branches := tuple(completion for completion in group.completions if completion in signal):
            trees.append(tree_of(group, branches))
    return Objective(trees, signal, weights, divisor, all_tokens)


def _advantages(group: Group, recipe: Recipe, custom: CustomAdvantage | None) -> Sequence[float | None]:
    algorithm, outcomes = recipe.algorithm, group.outcomes()
    if algorithm.is_supervised:
        return [1.0] * len(group.completions)
    if custom:
        found = custom.of_group(outcomes, group.batch_deviation, group.set)
    else:
        found = advantages([one.score.total for one in outcomes], algorithm.method, group.batch_deviation)
    own = [found[at] for at in group.places or range(len(found))]
    # A completion without a reward can still learn from a teacher.
    return [algorithm.reward_weight * (advantage or 0.0) for advantage in own] if recipe.teacher else own
