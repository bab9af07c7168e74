"""Opens a run folder for a recipe: as a new run, a branch of another, or the same run again."""

import shutil
from dataclasses import replace
from pathlib import Path

from checkpoints.files import whole_folder, write_whole
from checkpoints.history import completed_lines, evaluations_of
from checkpoints.inputs import Inputs
from checkpoints.migration import adopt_score_log
from checkpoints.pinned_model import pin
from checkpoints.retention import best_steps, milestones_after
from checkpoints.run_folder import RunFolder
from checkpoints.secrecy import changed_variables, protect_secrets
from checkpoints.store import verify_checkpoint
from checkpoints.versions import FORMAT, library_versions
from gpu.preflight.conflicts import branch_point, changed_code, changed_settings, changes_since, fingerprints_then
from grpo.algorithm.evaluations import conditions
from grpo.config.recipe_files import dump_recipe
from grpo.config.redaction import redacted
from grpo.errors import some_of
from tasks.rebuilding import catch_up_with, rebuild_metrics
from tasks.rewinding import keep_what_can_be_replayed
from tasks.run import Run
from tasks.saves import prune_checkpoints


def reconcile(run: Run) -> None:
    """Brings the folder in line with the recipe. The caller holds its lock, and has called `refuse_conflicts`."""
    inputs, folder, earlier = run.inputs, run.folder, run.log.record
    changed = changes_since(inputs, earlier)
    if earlier.state == "completed":
        rebuild_metrics(run)
    if earlier.state == "completed" and not changed:
        protect_secrets(folder, run.log.record, run.recipe)
        return
    is_new, steps = not folder.record_file.exists(), folder.checkpoints.steps()
    current = {"model": inputs.model, "fingerprints": inputs.fingerprints, "recipe": inputs.recipe}
    current |= {"data_commits": inputs.data.commits, "workdir": str(inputs.workdir), "format": FORMAT}
    current |= {"named_checkpoints": inputs.named_checkpoints, "reward_commits": inputs.reward_commits}
    spared = milestones_after(steps, earlier.recipe.checkpoint, inputs.recipe.checkpoint)
    if "publish.metric" in changed:
        spared |= best_steps(steps, evaluations_of(folder), earlier.recipe.publish.metric)
    spared -= set(earlier.milestones)
    current["milestones"] = sorted({*earlier.milestones, *spared} & set(steps))
    of_format_1 = [conditions(earlier.recipe, fingerprints_then(earlier, inputs), version=1)] * (earlier.format == 1)
    known = earlier.evaluation_series or of_format_1
    current["evaluation_series"] = _with_current_series(known, inputs)
    if inputs.recipe.publish.replace:
        current["may_replace"] = inputs.recipe.publish.to
    changed |= changed_variables(folder, inputs.recipe, changed)
    if any(key.startswith(("trainer.", "generator.")) for key in changed):  # More may fit now.
        current["microbatch_limits"] = {}
    run.log.update(state="running", cause=None, failed_worker=None, workers=[], versions=library_versions(), **current)
    stored = inputs.recipe.model_dump()
    stored["publish"]["replace"] = False  # It is the user's word on one model, and not on all that may come there.
    write_whole(folder.recipe_file, dump_recipe(stored), private=stored != redacted(stored))
    protect_secrets(folder, run.log.record, run.recipe)
    if inputs.recipe.steps not in steps or inputs.model.awaits_conversion:
        run.inputs = replace(inputs, model=pin(inputs.model, folder.path, run.survey.config_changes))
        teacher = inputs.teacher and pin(inputs.teacher, folder.teacher, run.survey.teacher_config_changes)
        run.inputs = replace(run.inputs, teacher=teacher)
        run.log.update(model=run.inputs.model, teacher=teacher)
    if not is_new:
        folder.note("resumed", f"Resumed after step {earlier.step}.", step=earlier.step)
    _note_changes(run, changed)
    if spared:
        listed = some_of((path.name for path in map(folder.checkpoints.path, spared)), 10)
        run.log.warn(f"The earlier settings kept these checkpoints, which stay until you delete them: {listed}.")
    checkpoint = _newest_checkpoint(run)
    if run.log.record.step or not inputs.recipe.branch_from:  # Otherwise it is about to branch.
        catch_up_with(run, checkpoint)
    rebuild_metrics(run)
    keep_what_can_be_replayed(run, checkpoint)
    adopt_score_log(folder.path, [folder.rollouts, folder.evaluations])
    if inputs.recipe.branch_from and not run.log.record.step:
        _branch(run)
    if not run.remaining_steps():  # Otherwise the trainers must first have found the newest checkpoint whole.
        prune_checkpoints(run)


def _newest_checkpoint(run: Run) -> int:
    """Hashing its files is left to the trainers, which share that work, unless none will be started."""
    store = run.folder.checkpoints

    def verify(checkpoint: Path) -> None:
        verify_checkpoint(checkpoint, hashes=checkpoint == store.path(run.recipe.steps))

    return store.whole(max, run.folder.set_aside, verify) or 0


def _note_changes(run: Run, changed: dict[str, tuple[object, object]]) -> None:
    for key, (old, new) in changed.items():
        message = f"`{key}` changed from {old} to {new}."
        run.folder.note("changed", message, step=run.log.record.step, key=key, old=old, new=new)


def _with_current_series(known: list[str], inputs: Inputs) -> list[str]:
    return list(dict.fromkeys([*known, conditions(inputs.recipe, inputs.fingerprints)]))


def _branch(run: Run) -> None:
    origin, manifest = Path(run.recipe.branch_from or ""), branch_point(run.inputs, verify_checkpoint)
    with whole_folder(run.folder.checkpoints.path(manifest.step)) as scratch:
        shutil.copytree(origin, scratch, dirs_exist_ok=True)
    parent = RunFolder(origin.parent.parent)
    history = [line for line in parent.metrics.read() if line["step"] < manifest.step]
    # What a checkpoint of format 1 was evaluated with is not known, so that is a series apart.
    shift = -1 if manifest.format == 1 else 0
    run.log.replace_metrics(completed_lines(parent, [*history, manifest.metrics], shift))
    run.folder.checkpoints.protect_secrets()
    if manifest.fingerprints.get("data.train") == run.inputs.fingerprints["data.train"]:
        run.folder.solved.copy_from(parent.solved, manifest.step)
    run.log.update(step=manifest.step, evaluation_series=_with_current_series(manifest.evaluation_series, run.inputs))
    run.folder.note("branched", f"Branched from {origin}.", step=manifest.step)
    code = changed_code(manifest.fingerprints, run.inputs) if manifest.fingerprints else {}
    _note_changes(run, changed_settings(manifest.recipe, run.recipe) | code)
