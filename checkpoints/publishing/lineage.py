"""Where a checkpoint comes from, in words that hold no path."""

from pathlib import Path

from checkpoints.base_model import as_code
from checkpoints.store import Manifest


def lineage_of(manifest: Manifest) -> list[str]:
    """The model, its parent, and so on, each in words."""
    recipe = manifest.recipe
    found = [f"step {manifest.step} of the run {as_code(Path(recipe.output).name)}"]
    if recipe.branch_from:
        origin = Path(recipe.branch_from)
        is_in_a_run = origin.parent.name == "checkpoints"
        found.append(as_code(origin.name) + f" of the run {as_code(origin.parent.parent.name)}" * is_in_a_run)
    return found + manifest.model.ancestry
