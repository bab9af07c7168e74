"""Hashes of the settings that decide what a step samples and learns. The others affect only speed."""

import hashlib
import json
from dataclasses import asdict
from typing import Any

from grpo.config.recipe import ComputeDtype, Recipe
from grpo.config.settings import Settings
from grpo.data.problems import Split
from grpo.data.settings import PROMPT_SETTINGS

_LATER_IN_ALGORITHM = (
    *("importance_ratio", "importance_outliers", "passes", "entropy_bonus", "reward_weight", "teacher_weight"),
)
_LATER_IN_DATA = ("rest_solved", "completion_column")


def training_fingerprint(recipe: Recipe, dtype: ComputeDtype, prompt_limit: int, method_code: str | None) -> str:
    settings = recipe.model_dump(include={"rollout", "optimizer"})
    settings["rollout"] = _without_unused(settings["rollout"], recipe.rollout, "router_replay", "partial")
    settings["freeze_router"] = recipe.trainer.megatron.freeze_router
    settings["turns"] = recipe.turns.model_dump(exclude={"timeout", "concurrency"})
    if dtype == "bfloat16" and recipe.model.rounding_in_force != "nearest":
        settings["rounding"] = recipe.model.rounding_in_force
    algorithm = recipe.algorithm.model_dump(exclude={"name", "max_logprob_gap", "advantage", "loss"}) | asdict(
        recipe.algorithm.method
    )
    algorithm = _without_unused(algorithm, recipe.algorithm, *_LATER_IN_ALGORITHM)
    algorithm |= {"code": method_code} if method_code else {}
    data = recipe.data.model_dump(include={*PROMPT_SETTINGS, *recipe.data.readings, *_LATER_IN_DATA})
    data = _without_unused(data, recipe.data, *_LATER_IN_DATA) | _named_sets(recipe, "train")
    horizon = None if recipe.optimizer.schedule == "constant" else recipe.steps
    return _digest([settings, algorithm, data, dtype, horizon, prompt_limit])


def evaluation_fingerprint(recipe: Recipe, of_training: str) -> str:
    return _digest(
        [of_training, recipe.evaluate.model_dump(exclude={"every", "pass_at"}) | _named_sets(recipe, "eval")]
    )


def _named_sets(recipe: Recipe, split: Split) -> dict[str, Any]:
    return {f"set {one.id.name}": (one.weight, one.reading) for one in recipe.sets_of(split) if one.id.name}


def _without_unused(values: dict[str, Any], section: Settings, *keys: str) -> dict[str, Any]:
    """Format 1 did not have those settings, so they enter a fingerprint only when they are not at their default."""
    fields = type(section).model_fields
    return {key: value for key, value in values.items() if key not in keys or value != fields[key].default}


def _digest(described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()[:16]
