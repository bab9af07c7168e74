"""Finds the checkpoint that `RUN/best` or `RUN/last` stands for."""

from pathlib import Path

from checkpoints.history import evaluations_of
from checkpoints.run_folder import RunFolder
from grpo.algorithm.evaluations import best_of, comparable
from grpo.errors import BadInput, some_of


def chosen_step(run: RunFolder, choice: str, steps: list[int], metric: str | None = None) -> int | None:
    """`choice` is `last`, `best` or a step. Unset, `metric` is as in the run's recipe."""
    record, kept = run.require_record(), run.checkpoints.steps()
    # A finished run may have given up the checkpoint that it has published, and another must not stand in for it.
    published = {one.step for one in record.publications if Path(one.to).parent == Path(record.recipe.output)}
    dropped = [step for step in {record.step, *published} if step and step not in kept and record.state == "completed"]
    step = _choose(run, choice, [*steps, *dropped], metric or record.recipe.publish.metric)
    if step in dropped:
        there = f" Its weights are in {run.model}." if step in published else ""
        raise BadInput(f"{run.path} no longer has its checkpoint `{choice}`, which was that of step {step}.{there}")
    return step


def _choose(run: RunFolder, choice: str, steps: list[int], metric: str | None) -> int | None:
    if choice == "last":
        return max(steps, default=None)
    if choice != "best":
        named = choice.removeprefix("step-")
        return int(named) if named.isdecimal() and int(named) in steps else None
    evaluations = comparable(evaluations_of(run))
    known = list(dict.fromkeys(key for one in evaluations for key in one.metrics))
    if metric and metric not in known:
        raise BadInput(f"{run.path} has no evaluation metric `{metric}`. It has: {some_of(known, 20) or 'none'}.")
    return best.step if (best := best_of(evaluations, steps, metric)) else None


def no_such_checkpoint(run: RunFolder, choice: str) -> str:
    what = (
        "checkpoint that was scored with the latest rewards and settings"
        if choice == "best"
        else f"checkpoint `{choice}`"
    )
    return f"{run.path} has no {what}. It keeps these steps: {', '.join(map(str, run.checkpoints.steps())) or 'none'}."


def named_checkpoint(key: str, path: str) -> str:
    """Any other path stays as it is."""
    place = Path(path)
    if not path.startswith("/") or place.name not in ("best", "last") or place.exists():
        return path
    run = RunFolder(place.parent.parent if place.parent.name == "checkpoints" else place.parent)
    if not run.record_file.exists():
        raise BadInput(f"`{key}`: {run.path} is no run folder. Write RUN/{place.name}, as in runs/first/{place.name}.")
    if (step := chosen_step(run, place.name, run.checkpoints.steps())) is None:
        raise BadInput(f"`{key}`: {no_such_checkpoint(run, place.name)}")
    return str(run.checkpoints.path(step))
