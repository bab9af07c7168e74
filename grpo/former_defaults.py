"""A run that an earlier release started goes on with the defaults of that release."""

from collections.abc import Mapping
from typing import Any

from grpo.recipe import Recipe

FormerDefaults = dict[str, Any]
"""Values by `section.key`."""

FORMAT_1_DEFAULTS: FormerDefaults = {
    "model.rounding": "nearest",
    "data.exclude_eval": False,
    "algorithm.aggregation": "sequence",
    "algorithm.importance_cap": None,
}


def with_former_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> Recipe:
    """They take the place of today's only where the recipe makes no choice."""
    return _exchanged(recipe, {key: (_default(recipe, key), former) for key, former in defaults.items()})


def without_former_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> Recipe:
    return _exchanged(recipe, {key: (former, _default(recipe, key)) for key, former in defaults.items()})


def _default(recipe: Recipe, dotted: str) -> Any:
    section, key = dotted.split(".")
    return type(getattr(recipe, section)).model_fields[key].default


def _exchanged(recipe: Recipe, changes: Mapping[str, tuple[Any, Any]]) -> Recipe:
    for dotted, (old, new) in changes.items():
        name, key = dotted.split(".")
        section = getattr(recipe, name)
        is_the_presets = key == "aggregation" and recipe.algorithm.name != "grpo"
        if getattr(section, key) == old and not is_the_presets:
            recipe = recipe.model_copy(update={name: section.model_copy(update={key: new})})
    return recipe
