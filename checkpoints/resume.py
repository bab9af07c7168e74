"""Opens a run folder for a recipe: as a new run, a branch of another, or the same run again."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from checkpoints.files import whole_folder, write_whole
from checkpoints.history import completed_lines
from checkpoints.inputs import Inputs
from checkpoints.pinned_model import pin
from checkpoints.retention import milestones_after
from checkpoints.run import Run
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.secrecy import changed_variables, protect_secrets
from checkpoints.store import Manifest, is_checkpoint, read_manifest, verify_checkpoint
from checkpoints.versions import FORMAT, library_versions
from grpo.algorithm.evaluations import conditions
from grpo.config.recipe import Recipe
from grpo.config.recipe_files import differences, dump_recipe
from grpo.config.redaction import redacted
from grpo.errors import BadInput, Damaged, some_of

# These say where something is, and fingerprints tell whether it is still the same thing.
_LOCATIONS = (
    *("model.name", "model.base", "model.revision"),
    *("output", "rewards", "tools", "environment", "environment.name", "branch_from"),
    *(f"data.{key}" for key in ("train", "eval", "subset", "eval_subset", "train_split", "eval_split", "revision")),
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
        _branch_point(inputs, read_manifest)
    if earlier is None or not folder.has_begun(earlier):
        return
    identity = {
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
    changed = _changes(inputs, earlier)
    saved = max(folder.checkpoints.steps(), default=0)
    if earlier.state == "completed":
        extended = recipe.steps > earlier.recipe.steps
        # What a run goes on with decides where its next model goes, and which checkpoints it keeps.
        free = {key for key in changed if key == "steps" or key.startswith(("publish.", "checkpoint."))}
        if refused := changed.keys() - (free if extended else set()):
            raise BadInput(
                f"The run in {folder.path} has finished, and only `steps` can be raised, but this changes "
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


def reconcile(run: Run) -> None:
    """Brings the folder in line with the recipe. The caller holds its lock, and has called `refuse_conflicts`."""
    inputs, folder, earlier = run.inputs, run.folder, run.record
    changed = _changes(inputs, earlier)
    if earlier.state == "completed" and not changed:
        protect_secrets(run)
        return
    is_new, steps = not folder.record_file.exists(), folder.checkpoints.steps()
    current = {"model": inputs.model, "fingerprints": inputs.fingerprints, "recipe": inputs.recipe}
    current |= {"data_commits": inputs.data.commits, "workdir": str(inputs.workdir), "format": FORMAT}
    spared = milestones_after(steps, earlier.recipe.checkpoint, inputs.recipe.checkpoint) - set(earlier.milestones)
    current["milestones"] = sorted({*earlier.milestones, *spared} & set(steps))
    of_format_1 = [conditions(earlier.recipe, _fingerprints(earlier, inputs), version=1)] * (earlier.format == 1)
    known = earlier.evaluation_series or of_format_1
    current["evaluation_series"] = _with_current_series(known, inputs)
    if inputs.recipe.publish.replace:
        current["may_replace"] = inputs.recipe.publish.to
    changed |= changed_variables(folder, inputs.recipe, changed)
    if any(key.startswith(("trainer.", "generator.")) for key in changed):  # More may fit now.
        current["microbatch_limits"] = {}
    run.update(state="running", cause=None, failed_worker=None, workers=[], versions=library_versions(), **current)
    stored = inputs.recipe.model_dump()
    stored["publish"]["replace"] = False  # It is the user's word on one model, and not on all that may come there.
    write_whole(folder.recipe_file, dump_recipe(stored), private=stored != redacted(stored))
    protect_secrets(run)
    if inputs.recipe.steps not in steps or inputs.model.is_unmerged:
        run.inputs = replace(inputs, model=pin(inputs.model, folder.path, run.survey.config_changes))
        run.update(model=run.inputs.model)
    if not is_new:
        folder.note("resumed", f"Resumed after step {earlier.step}.", step=earlier.step)
    _note_changes(run, changed)
    if spared:
        listed = some_of((path.name for path in map(folder.checkpoints.path, spared)), 10)
        run.warn(f"The earlier settings kept these checkpoints, which stay until you delete them: {listed}.")
    _keep_what_can_be_replayed(run)
    if inputs.recipe.branch_from and not run.record.step:
        _branch(run)
    run.prune_checkpoints()


def _note_changes(run: Run, changed: dict[str, tuple[object, object]]) -> None:
    for key, (old, new) in changed.items():
        message = f"`{key}` changed from {old} to {new}."
        run.folder.note("changed", message, step=run.record.step, key=key, old=old, new=new)


def _with_current_series(known: list[str], inputs: Inputs) -> list[str]:
    return list(dict.fromkeys([*known, conditions(inputs.recipe, inputs.fingerprints)]))


def _fingerprints(earlier: RunRecord, inputs: Inputs) -> dict[str, str | None]:
    """Those of format 1 do not cover imported modules, so there these are taken to be as they were."""
    narrow = replace(
        inputs, rewards=inputs.rewards.without_imports(), environment_code=inputs.environment_code.without_imports()
    )
    is_same = [key for key, value in narrow.fingerprints.items() if earlier.fingerprints.get(key) == value]
    return earlier.fingerprints | {key: inputs.fingerprints[key] for key in is_same if earlier.format == 1}


def _trained(recipe: Recipe) -> dict[str, object]:
    """The settings that decide which tensors a checkpoint holds."""
    return {f"model.{key}": value for key, value in recipe.model.model_dump(include={"lora", "freeze_vision"}).items()}


def _changes(inputs: Inputs, earlier: RunRecord) -> dict[str, tuple[object, object]]:
    changed = _changed_settings(earlier.recipe, inputs.recipe)
    if earlier.format == 1 and changed.get("publish.dtype") == ("auto", "source"):  # Stored as that, and read as this.
        del changed["publish.dtype"]
    return changed | _changed_code(_fingerprints(earlier, inputs), inputs)


def _changed_settings(before: Recipe, now: Recipe) -> dict[str, tuple[object, object]]:
    return {
        key: (old, new)
        for key, (old, new) in differences(before, now).items()
        if key not in (*_LOCATIONS, "publish.replace") and (old, new) != (_CHOSEN_BY_THE_PLAN.get(key), None)
    }


def _changed_code(before: Mapping[str, str | None], inputs: Inputs) -> dict[str, tuple[object, object]]:
    pairs = {key: (before.get(key), inputs.fingerprints[key]) for key in ("rewards", "tools")}
    return {key: (old, new) for key, (old, new) in pairs.items() if old != new}


def _keep_what_can_be_replayed(run: Run) -> None:
    run.tidy(run.record.step + 1, "It is from steps that the run went back on.")
    if run.record.step >= run.recipe.steps:
        run.rewind(run.recipe.steps, "`steps` was lowered.")
    for step in range(run.last_checkpoint() + 1, run.record.step + 1):
        if (run.rollouts(step) is not None) != run.trains_at(step):
            run.rewind(step - 1, f"Step {step} cannot be trained again as it was.")
            return
    if not run.trains_at(run.record.step + 1):
        run.rewind(run.record.step, "The step is skipped.")


def _branch_point(inputs: Inputs, read: Callable[[Path], Manifest]) -> Manifest:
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


def _branch(run: Run) -> None:
    origin, manifest = Path(run.recipe.branch_from or ""), _branch_point(run.inputs, verify_checkpoint)
    with whole_folder(run.folder.checkpoints.path(manifest.step)) as scratch:
        shutil.copytree(origin, scratch, dirs_exist_ok=True)
    parent = RunFolder(origin.parent.parent)
    history = [line for line in parent.metrics.read() if line["step"] < manifest.step]
    # What a checkpoint of format 1 was evaluated with is not known, so that is a series apart.
    run.metrics = completed_lines(parent, [*history, manifest.metrics], shift=-1 if manifest.format == 1 else 0)
    run.folder.metrics.replace(run.metrics)
    run.folder.checkpoints.protect_secrets()
    run.update(step=manifest.step, evaluation_series=_with_current_series(manifest.evaluation_series, run.inputs))
    run.folder.note("branched", f"Branched from {origin}.", step=manifest.step)
    code = _changed_code(manifest.fingerprints, run.inputs) if manifest.fingerprints else {}
    _note_changes(run, _changed_settings(manifest.recipe, run.recipe) | code)
