"""Compares a recipe with the run that its folder already holds, and with the checkpoint that it branches from."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from checkpoints.inputs import Inputs
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.store import Manifest, is_checkpoint, read_manifest
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import differences
from grpo.errors import BadInput, Damaged, some_of

# These say where something is, and fingerprints tell whether it is still the same thing.
_LOCATIONS = (
    *("model.name", "model.base", "model.revision"),
    *("output", "rewards", "tools", "environment", "environment.name", "agent", "agent.name", "branch_from"),
    *("algorithm.advantage", "algorithm.loss", "teacher.name", "teacher.revision"),
    *(f"data.{key}" for key in ("train", "eval", "subset", "eval_subset", "train_split", "eval_split", "revision")),
)
_LOCATIONS_IN_A_SET = re.compile(
    r"data\.(train|eval)\..+\.(source|subset|split|revision|rewards|tools|environment(\.name)?)"
)
# Stored recipes hold every default of their day. That the plan now chooses these is no change by the user.
_CHOSEN_BY_THE_PLAN = {
    "trainer.microbatch_tokens": 16384,
    "trainer.activation_checkpointing": False,
    "trainer.optimizer_offload": False,
}


def refuse_conflicts(inputs: Inputs, folder: RunFolder, earlier: RunRecord | None) -> None:
    """Raises `BadInput` for what the run in `folder` cannot obey. It writes nothing."""
    recipe = inputs.recipe
    if recipe.branch_from and not (earlier and earlier.step):
        branch_point(inputs, read_manifest)
    if earlier is None or not folder.has_begun(earlier):
        return
    if earlier.recipe.steps and not recipe.steps:
        raise BadInput(
            f"{folder.path} holds a run that trains. Give the evaluation an `output` of its own. "
            f"To evaluate what that run has learned, also set model.name={folder.path}/last."
        )
    teachers = earlier.fingerprints.get("teacher"), inputs.fingerprints.get("teacher")
    identity = {
        "algorithm.name": tuple(r.algorithm.is_supervised for r in (earlier.recipe, recipe)),
        "teacher.name": teachers if earlier.recipe.steps else (None, None),
        "model.name": (earlier.model.fingerprint, inputs.model.fingerprint),
        "data.exclude_eval": tuple(r.data.exclude_eval is False for r in (earlier.recipe, recipe)),
        "data.holdout": (earlier.recipe.data.holdout, recipe.data.holdout),
        **{key: (earlier.fingerprints[key], inputs.fingerprints[key]) for key in ("data.train", "data.eval")},
        **{key: (_trained(earlier.recipe)[key], now) for key, now in _trained(recipe).items()},
        "seed": (earlier.recipe.seed, recipe.seed),
        # RUN/checkpoints/step-N, wherever that has been moved to.
        "branch_from": tuple(Path(r.branch_from or "").parts[-3:] for r in (earlier.recipe, recipe)),
    }
    for key, (before, now) in identity.items():
        if before != now:
            old, new = differences(earlier.recipe, recipe).get(key, (None, None))
            old, new = (before, now) if key in _trained(recipe) else (old, new)
            how = "its content has changed" if old == new else f"it was {old}, and is now {new}"
            raise BadInput(f"{folder.path} holds a run with another `{key}`: {how}. Choose a new `output`.")
    changed = changes_since(inputs, earlier)
    saved = max(folder.checkpoints.steps(), default=0)
    if earlier.state == "completed":
        extended = recipe.steps > earlier.recipe.steps
        # What a run goes on with decides where its next model goes, and which checkpoints it keeps.
        free = {key for key in changed if key == "steps" or key.startswith(("publish.", "checkpoint."))}
        if refused := changed.keys() - (free if extended else set()):
            ended = "has finished, and only `steps` can be raised" if recipe.steps else "is a finished evaluation"
            raise BadInput(
                f"The run in {folder.path} {ended}, but this changes "
                f"{some_of(f'`{key}`' for key in refused)}. Choose a new `output`."
                + (" `grpoflow publish` sends a finished run elsewhere." if "publish.to" in refused else "")
            )
        if extended and saved < earlier.step:
            raise BadInput(f"The run in {folder.path} cannot be extended: its last checkpoint is gone.")
    if recipe.steps < saved:
        raise BadInput(f"`steps` is {recipe.steps}, but {folder.path} already has a checkpoint of step {saved}.")
    if past := [step for step in set(recipe.skip_steps) ^ set(earlier.recipe.skip_steps) if step <= saved]:
        raise BadInput(
            f"`skip_steps` changes step {min(past)}, which is already in the checkpoint of step {saved}. "
            "Choose a new `output`, and set `branch_from` to an earlier checkpoint."
        )


def fingerprints_then(earlier: RunRecord, inputs: Inputs) -> dict[str, str | None]:
    """Those of format 1 do not cover imported modules, so there these are taken to be as they were."""
    narrow = replace(inputs, rewards=inputs.rewards.without_imports(), turn_code=inputs.turn_code.without_imports())
    is_same = [key for key, value in narrow.fingerprints.items() if earlier.fingerprints.get(key) == value]
    return earlier.fingerprints | {key: inputs.fingerprints[key] for key in is_same if earlier.format == 1}


def _trained(recipe: Recipe) -> dict[str, object]:
    """The settings that decide which tensors a checkpoint holds."""
    return {f"model.{key}": value for key, value in recipe.model.model_dump(include={"lora", "freeze_vision"}).items()}


def changes_since(inputs: Inputs, earlier: RunRecord) -> dict[str, tuple[object, object]]:
    changed = changed_settings(earlier.recipe, inputs.recipe)
    if earlier.format == 1 and changed.get("publish.dtype") == ("auto", "source"):  # Stored as that, and read as this.
        del changed["publish.dtype"]
    return changed | changed_code(fingerprints_then(earlier, inputs), inputs)


def changed_settings(before: Recipe, now: Recipe) -> dict[str, tuple[object, object]]:
    marks = [
        sorted({(r.label, r.pass_mark) for one in own.sets for r in one.rewards if r.pass_mark is not None})
        for own in (before, now)
    ]
    found = differences(before, now) | ({"pass_mark": (marks[0], marks[1])} if marks[0] != marks[1] else {})
    return {
        key: (old, new)
        for key, (old, new) in found.items()
        if key not in (*_LOCATIONS, "publish.replace")
        and not _LOCATIONS_IN_A_SET.fullmatch(key)
        and (old, new) != (_CHOSEN_BY_THE_PLAN.get(key), None)
    }


def changed_code(before: Mapping[str, str | None], inputs: Inputs) -> dict[str, tuple[object, object]]:
    pairs = {key: (before.get(key), inputs.fingerprints.get(key)) for key in ("rewards", "tools", "method")}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def branch_point(inputs: Inputs, read: Callable[[Path], Manifest]) -> Manifest:
    origin = Path(inputs.recipe.branch_from or "")
    if not is_checkpoint(origin):
        raise BadInput(f"`branch_from`: {origin} is no checkpoint. Name one like RUN/checkpoints/step-000010.")
    try:
        manifest = read(origin)
    except Damaged as damage:
        raise BadInput(f"`branch_from`: {damage}") from None
    if manifest.model.fingerprint != inputs.model.fingerprint:
        raise BadInput(f"`branch_from`: {origin} was trained from {manifest.model.name}, and `model.name` is another.")
    for key, theirs in _trained(manifest.recipe).items():
        if theirs != _trained(inputs.recipe)[key]:
            raise BadInput(f"`branch_from`: {origin} was trained with `{key}` as {theirs}, and this run has another.")
    if manifest.step >= inputs.recipe.steps:
        raise BadInput(f"`branch_from` is at step {manifest.step} already, so `steps` must be higher.")
    if past := [s for s in inputs.recipe.skip_steps if s <= manifest.step and s not in manifest.recipe.skip_steps]:
        raise BadInput(f"`skip_steps` names step {min(past)}, which `branch_from` has already trained.")
    return manifest
