"""The flow that only evaluates. It is the training flow with no steps, and so with no trainer."""

from collections.abc import Sequence
from functools import partial

from flows.training import DiscreetFlow, RunSummary, run_recipe
from grpo.config.recipe_files import ONLY_EVALUATING


@partial(DiscreetFlow, name="grpo")
def evaluate(recipe: str, overrides: Sequence[str] = ()) -> RunSummary:
    """Evaluates the recipe's model on its held-out data, and keeps every sample. Running or retrying it again resumes.

    Args:
        recipe: A YAML file, or a built-in name such as quickstart.
        overrides: Changes to the recipe, such as model.name=runs/first/best.
    """
    return run_recipe(recipe, [*overrides, ONLY_EVALUATING])
