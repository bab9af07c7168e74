"""Opens a run folder for a recipe: as a new run, a branch of another, or the same run again."""

import shutil
from collections.abc import Callable
from pathlib import Path

from checkpoints.files import whole_folder, write_whole
from checkpoints.inputs import Inputs
from checkpoints.run import Run
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.store import Manifest, is_checkpoint, read_manifest, verify_checkpoint
from checkpoints.versions import library_versions
from grpo.errors import BadInput, Damaged, some_of
from grpo.recipe import Recipe
from grpo.recipe_files import SECRET_KEYS, differences, dump_recipe

# These say where something is, and fingerprints tell whether it is still the same thing.
_LOCATIONS = (
    *("output", "model.name", "model.revision", "rewards", "tools", "environment", "environment.name", "branch_from"),
    *(f"data.{key}" for key in ("train", "eval", "subset", "eval_subset", "train_split", "eval_split", "revision")),
)
# Stored recipes hold every default of their day. That the plan now chooses these is no change by the user.
_FORMER_DEFAULTS = {
    "trainer.microbatch_tokens": 16384,
    "trainer.activation_checkpointing": False,
    "trainer.optimizer_offload": False,
}


def refuse_conflicts(inputs: Inputs, folder: RunFolder, earlier: RunRecord | None) -> None:
    """Raises `BadInput` for what the run in `folder` cannot obey. It writes nothing."""
    recipe = inputs.recipe
    if recipe.branch_from and not (earlier and earlier.step):
        _branch_point(inputs, read_manifest)
    if earlier is None or not _has_begun(folder, earlier):
        return
    identity = {
        "model.name": (earlier.model.fingerprint, inputs.model.fingerprint),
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
        if refused := changed.keys() - ({"steps"} if extended else set()):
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
        return
    is_new = not folder.record_file.exists()
    current = {"model": inputs.model, "fingerprints": inputs.fingerprints, "recipe": inputs.recipe}
    current["data_commits"] = inputs.data.commits
    if any(key.startswith(("trainer.", "generator.")) for key in changed):  # More may fit now.
        current["microbatch_limits"] = {}
    run.update(state="running", cause=None, failed_worker=None, workers=[], versions=library_versions(), **current)
    write_whole(folder.recipe_file, dump_recipe(inputs.recipe.model_dump()))
    if not is_new:
        folder.note("resumed", f"Resumed after step {earlier.step}.", step=earlier.step)
    for key, values in changed.items():
        old, new = ("[hidden]", "[hidden]") if key.startswith(SECRET_KEYS) else values
        folder.note("changed", f"`{key}` changed from {old} to {new}.", step=run.record.step, key=key, old=old, new=new)
    _keep_what_can_be_replayed(run)
    if inputs.recipe.branch_from and not run.record.step:
        _branch(run)
    run.prune_checkpoints()


def _trained(recipe: Recipe) -> dict[str, object]:
    """The settings that decide which tensors a checkpoint holds."""
    return {f"model.{key}": value for key, value in recipe.model.model_dump(include={"lora", "freeze_vision"}).items()}


def _has_begun(folder: RunFolder, record: RunRecord) -> bool:
    return bool(record.step or folder.rollouts.steps() or folder.evaluations.steps())


def _changes(inputs: Inputs, earlier: RunRecord) -> dict[str, tuple[object, object]]:
    changed = {
        key: (old, new)
        for key, (old, new) in differences(earlier.recipe, inputs.recipe).items()
        if key not in _LOCATIONS and (old, new) != (_FORMER_DEFAULTS.get(key), None)
    }
    code = {key: (earlier.fingerprints.get(key), inputs.fingerprints[key]) for key in ("rewards", "tools")}
    return changed | {key: (before, now) for key, (before, now) in code.items() if before != now}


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
    history = [line for line in RunFolder(origin.parent.parent).metrics.read() if line["step"] < manifest.step]
    run.metrics = [*history, manifest.metrics]
    run.folder.metrics.replace(run.metrics)
    run.update(step=manifest.step)
    run.folder.note("branched", f"Branched from {origin}.", step=manifest.step)
