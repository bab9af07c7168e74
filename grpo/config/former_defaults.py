"""A run that an earlier release started goes on with the defaults of that release."""

from collections.abc import Mapping
from typing import Any

from grpo.config.recipe import Recipe
from grpo.data.settings import FORMAT_1_TOOL_FORMATS

FormerDefaults = dict[str, Any]
"""Values by `section.key`."""

FORMAT_1_DEFAULTS: FormerDefaults = {
    "model.rounding": "nearest",
    "data.exclude_eval": False,
    "data.strict": False,
    "data.stop_at_end_of_turn": False,
    "data.tool_formats": FORMAT_1_TOOL_FORMATS,
    "algorithm.importance_cap": None,
}


def with_former_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> Recipe:
    """Applies the old defaults wherever the recipe leaves a setting unset."""
    for dotted, former in defaults.items():
        name, key = dotted.split(".")
        section = getattr(recipe, name)
        if getattr(section, key) is None or key not in section.model_fields_set:
            recipe = recipe.model_copy(update={name: section.model_copy(update={key: former})})
    return recipe
