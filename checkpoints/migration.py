"""Reads what earlier releases have stored as today's code would have stored it."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, WrapSerializer

from checkpoints.journal.journal import Journal
from checkpoints.journal.score_log import log_file
from checkpoints.versions import require_known_format
from grpo.config.former_defaults import FORMAT_1_DEFAULTS, with_former_defaults
from grpo.config.recipe import Recipe
from grpo.config.user_code import digest

StoredRecipe = Annotated[
    Recipe, AfterValidator(Recipe.redacted), WrapSerializer(lambda recipe, write: write(recipe.redacted()))
]
"""Without secrets, whether it is written or read from a file of format 1, which holds them."""


def adopt_score_log(run: Path, journals: Sequence[Journal]) -> None:
    """Format 1 kept the finished reward calls of the batch under way in one file. Their keys tell their batch."""
    if (stored := run / "scores-under-way.jsonl").exists():
        for journal in journals:
            for step in journal.steps()[-2:]:
                journal.commits(step).mkdir(exist_ok=True)
                shutil.copyfile(stored, log_file(journal.commits(step), "format-1"))
        stored.unlink()


def migrated(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    """The content of a run.json or a manifest. Its `format` stays, until the run goes on."""
    require_known_format(fields["format"], path)
    if fields["format"] > 1:
        return fields
    recipe = with_former_defaults(Recipe.model_validate(fields["recipe"]), FORMAT_1_DEFAULTS)
    if recipe.publish.dtype == "source":  # The default then. It lost most of what a run in fp32 had learned.
        recipe = recipe.model_copy(update={"publish": recipe.publish.model_copy(update={"dtype": "auto"})})
    added = {"id": digest((recipe.output, fields["model"]["fingerprint"])), "former_defaults": FORMAT_1_DEFAULTS}
    return added | fields | {"recipe": recipe}
