"""Which completions an update learns from, and how much each token counts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from grpo.advantages import advantages
from grpo.packing import Tree
from grpo.recipe import Algorithm
from grpo.rollouts import Completion, Group


@dataclass(frozen=True)
class Objective:
    trees: list[Tree]
    """Only the completions whose gradient can differ from zero."""
    advantages: dict[Completion, float]
    weights: dict[Completion, np.ndarray]
    divisor: float
    """The weight of all scored tokens, those left out of `trees` included."""


def objective_of(groups: Sequence[Group], algorithm: Algorithm) -> Objective:
    trees, signal, weights, divisor = [], {}, {}, 0.0
    for group in groups:
        for completion, advantage in zip(
            group.completions, advantages([c.score.total for c in group.completions]), strict=True
        ):
            tokens = int(completion.loss_mask.sum())
            if advantage is None or not tokens:
                continue
            share = 1 if algorithm.aggregation == "sequence" else tokens
            divisor += share
            if advantage or algorithm.kl:
                signal[completion] = advantage
                weights[completion] = completion.loss_mask * np.float32(share / tokens)
        if branches := tuple(completion for completion in group.completions if completion in signal):
            trees.append(Tree(group.prompt_ids, branches))
    return Objective(trees, signal, weights, divisor)
