"""A run that an earlier release started goes on with the defaults of that release."""

from collections.abc import Iterator, Mapping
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
    for name, key, former in _applying(recipe, defaults):
        section = getattr(recipe, name)
        if getattr(section, key) is None or key not in section.model_fields_set:
            recipe = recipe.model_copy(update={name: section.model_copy(update={key: former})})
    return recipe


def without_former_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """For recipe.yaml, where they would look like the user's choice and outlast a change of algorithm."""
    tree = recipe.model_dump()
    for name, key, former in _applying(recipe, defaults):
        if tree[name][key] == former:
            tree[name][key] = None
    return tree


def _applying(recipe: Recipe, defaults: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    for dotted, former in defaults.items():
        name, key = dotted.split(".")
        if key != "aggregation" or recipe.algorithm.name == "grpo":  # The other presets are as they were.
            yield name, key, former
