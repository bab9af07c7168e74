"""The files of a run folder that may hold its secrets."""

from collections.abc import Collection
from contextlib import suppress

from checkpoints.lines import Line
from checkpoints.run_folder import RunFolder, RunRecord
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import read_yaml
from grpo.config.redaction import HIDDEN, redacted
from grpo.errors import BadInput


def protect_secrets(folder: RunFolder, record: RunRecord, recipe: Recipe) -> None:
    """The user's code may print its key, and format 1 stored the whole recipe in several files."""
    settings = recipe.model_dump()
    if not (recipe.secrets or settings != redacted(settings)):
        return
    with suppress(OSError):  # A finished run may be someone else's.
        if recipe.cluster.kind != "ray":  # Its workers may be another user's.
            folder.logs.chmod(0o700)
        folder.checkpoints.protect_secrets()
        if settings != redacted(settings):
            folder.recipe_file.chmod(0o600)
        if record.format == 1:
            folder.write_record(record)
        events = folder.events.read()
        if (kept := [*map(_without_secrets, events)]) != events:
            folder.events.replace(kept)


def _without_secrets(event: Line) -> Line:
    if event["event"] != "changed":
        return event
    old, new = (redacted(event[side], tuple(event["key"].split("."))) for side in ("old", "new"))
    return event | {"old": old, "new": new, "message": f"`{event['key']}` changed from {old} to {new}."}


def changed_variables(folder: RunFolder, recipe: Recipe, known: Collection[str]) -> dict[str, tuple[object, object]]:
    """Their values are only in recipe.yaml."""
    with suppress(BadInput, KeyError, TypeError, AttributeError):  # A new run, or a file that was edited.
        before = read_yaml(folder.recipe_file)["cluster"]["env"]
        keys = {f"cluster.env.{name}" for name, value in recipe.cluster.env.items() if before.get(name) != value}
        return dict.fromkeys(sorted(keys - set(known)), (HIDDEN, HIDDEN))
    return {}
