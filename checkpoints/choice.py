"""Finds the checkpoint that `RUN/best` or `RUN/last` stands for."""

from pathlib import Path

from checkpoints.history import evaluations_of
from checkpoints.run_folder import RunFolder
from grpo.algorithm.evaluations import best_of, comparable
from grpo.errors import BadInput, some_of


def chosen_step(run: RunFolder, choice: str, steps: list[int], metric: str | None = None) -> int | None:
    """`choice` is `last`, `best` or a step. Unset, `metric` is as in the run's recipe."""
    if choice == "last":
        return max(steps, default=None)
    if choice != "best":
        named = choice.removeprefix("step-")
        return int(named) if named.isdecimal() and int(named) in steps else None
    evaluations, metric = comparable(evaluations_of(run)), metric or run.require_record().recipe.publish.metric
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


def named_checkpoint(key: str, path: str, earlier: str | None) -> str:
    """Any other path stays as it is. `earlier` is what a run that has begun was given, which it stays with."""
    place = Path(path)
    if not path.startswith("/") or place.name not in ("best", "last") or place.exists():
        return path
    run = RunFolder(place.parent.parent if place.parent.name == "checkpoints" else place.parent)
    if earlier and Path(earlier).parent == run.checkpoints.folder:
        return earlier
    if not run.record_file.exists():
        raise BadInput(f"`{key}`: {run.path} is no run folder. Write RUN/{place.name}, as in runs/first/{place.name}.")
    if (step := chosen_step(run, place.name, run.checkpoints.steps())) is None:
        raise BadInput(f"`{key}`: {no_such_checkpoint(run, place.name)}")
    return str(run.checkpoints.path(step))
