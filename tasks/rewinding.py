"""Takes a run back to the latest step that it can reach again from a checkpoint and the journal."""

from tasks.run import Run

_GONE_BACK = "It is from steps that the run went back on."


def rewind(run: Run, step: int, reason: object) -> None:
    """Forgets the steps after `step`, and sets their rollouts aside."""
    if step < run.log.record.step:
        run.log.note("rewound", f"{reason} The run goes back from step {run.log.record.step} to step {step}.")
        run.log.update(step=step, step_metrics={})
    run.folder.rollouts.backlog.remove()
    _tidy(run, step, reason)


def keep_what_can_be_replayed(run: Run, checkpoint: int) -> None:
    """`checkpoint` is the step that the trainers start from."""
    _tidy(run, run.log.record.step + 1 + run.recipe.rollout.staleness, _GONE_BACK)
    if run.log.record.step >= run.recipe.steps:
        rewind(run, run.recipe.steps, "`steps` was lowered.")
    for step in range(checkpoint + 1, run.log.record.step + 1):
        if not run.rollouts.can_be_replayed(step):
            rewind(run, step - 1, f"Step {step} cannot be trained again as it was.")
            return
    for step in (step for step in run.folder.rollouts.steps() if step > run.log.record.step):
        if reason := _reason_to_drop(run, step):
            rewind(run, run.log.record.step, reason)
            return


def _reason_to_drop(run: Run, step: int) -> str | None:
    """For rollouts that have not been trained on yet."""
    if not run.schedule.trains_at(step):
        return "The step is skipped."
    if step > run.recipe.steps:
        return "`steps` was lowered."
    entry = run.rollouts.entry(step)
    return _GONE_BACK if entry and entry.stamp.version > run.log.record.step else None


def _tidy(run: Run, last_rollouts: int, reason: object) -> None:
    """Brings the other files in line with run.json, which `rewind` changes first."""
    log, applied = run.log, run.log.record.step
    if log.metrics and log.metrics[-1]["step"] > applied:
        log.replace_metrics([line for line in log.metrics if line["step"] <= applied])
    for journal, last in ((run.folder.rollouts, last_rollouts), (run.folder.evaluations, applied)):
        for step in journal.steps():
            if step > last:
                run.folder.set_step_aside(journal, step, reason)
