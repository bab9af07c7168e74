"""Compares the trainer's log-probabilities with the generator's. If they differ, the gradient is for another model."""

import math

import numpy as np

from grpo.config.recipe import ComputeDtype, Recipe
from grpo.errors import UnsoundStep

_LIMITS: dict[ComputeDtype, float] = {"float32": 0.01, "bfloat16": 0.15}
# Extra gap allowed for each version by which a token is old. Weights that were never refit are off by over twice this.
_ONE_STEP = 0.5
_OUTLIER_SHARE = 0.02
# Fewer tokens say too little to be judged alone.
_FEW_TOKENS = 8


def gap_limit(recipe: Recipe, dtype: ComputeDtype, age: int = 0) -> float:
    return recipe.algorithm.max_logprob_gap or rounding_limit(recipe, dtype, _ONE_STEP * age)


def rounding_limit(recipe: Recipe, dtype: ComputeDtype, more: float = 0.0) -> float:
    # A low temperature magnifies the rounding in the logits.
    return (_LIMITS[dtype] + more) / min(recipe.rollout.temperature, 1.0)


def typical_gap(gaps: np.ndarray) -> float:
    """The mean absolute gap without the largest 2%. A token can be far off harmlessly, as at a near tie in a router."""
    usual = np.sort(np.abs(gaps.astype(np.float64)))[: -max(1, int(len(gaps) * _OUTLIER_SHARE))]
    return float(usual.mean()) if usual.size else 0.0


def gap_metrics(gaps: np.ndarray, ages: np.ndarray, recipe: Recipe, dtype: ComputeDtype) -> dict[str, float]:
    """Raises if the gaps are too large. The youngest tokens are judged alone, as old ones would hide a broken refit."""
    age = int(np.sort(ages)[:_FEW_TOKENS].max(initial=0))
    found = {"logprob_error": checked_logprob_error(gaps[ages <= age], gap_limit(recipe, dtype, age))}
    if (ages > age).any():
        found |= {} if age else {"logprob_error/fresh": found["logprob_error"]}
        found["logprob_error"] = checked_logprob_error(gaps, math.inf)
    if recipe.rollout.staleness and len(gaps):
        weights = np.exp(gaps.astype(np.float64) - gaps.max())
        found["effective_sample_size"] = float(weights.mean() ** 2 / (weights**2).mean())
    return found


def checked_logprob_error(gaps: np.ndarray, limit: float) -> float:
    """The mean of exp of the absolute gaps, where 1.0 is perfect. Raises if the typical gap is past `limit`."""
    if not np.isfinite(gaps).all():
        raise UnsoundStep("Some log-probabilities are not finite, so the model has diverged or its weights are broken.")
    if (usual := typical_gap(gaps)) > limit:
        raise UnsoundStep(
            f"The trainer's log-probabilities differ from the generator's by {usual:.3g} nats a token, and "
            f"the limit is {limit:.3g}. Most likely the generator sampled from other weights, or computes this model "
            "differently: look at `generator.vllm`, or try `generator.backend=torch` or `model.dtype=float32`. "
            "`algorithm.max_logprob_gap` sets the limit."
        )
    return float(np.exp(np.minimum(np.sort(np.abs(gaps.astype(np.float64))), 80)).mean())
