"""The stages of a step. Each looks in the run folder before it computes, so it is safe to repeat."""

import time
from dataclasses import replace

from checkpoints.journal import Entry, Journal, Stamp
from checkpoints.run import Run
from gpu.workers import Workers
from grpo.problems import DataSet
from grpo.rollouts import Assignment, Sampling, reward_means
from tasks.stage import stage


@stage
def generate(run: Run, workers: Workers, step: int) -> None:
    if run.rollouts(step) is None:
        settings = run.recipe.rollout
        sampling = Sampling(settings.group, settings.max_new_tokens, settings.temperature)
        run.folder.rollouts.write(step, _generated(run, workers, step - 1, run.assignments(step), sampling))


@stage
def score(run: Run, workers: Workers, step: int) -> None:
    _score(run, workers, run.folder.rollouts, step, run.inputs.train)


@stage
def train(run: Run, workers: Workers, step: int) -> None:
    if run.record.step >= step:
        return
    began = time.monotonic()
    metrics: dict[str, object] = {**workers.train(step)}
    if entry := run.rollouts(step):
        metrics |= {f"reward/{label}": mean for label, mean in reward_means(entry.groups).items()}
        metrics |= {f"time/{name}": seconds for name, seconds in entry.stamp.seconds.items()}
    else:
        metrics["skipped"] = True
    run.update(step=step, step_metrics=metrics | {"time/train": time.monotonic() - began, "time/refit": 0.0})


@stage
def checkpoint(run: Run, workers: Workers, step: int) -> None:
    began = time.monotonic()
    workers.begin_save(step)
    run.measure({"time/checkpoint": time.monotonic() - began})


@stage
def refit(run: Run, workers: Workers, step: int) -> None:
    if step < run.recipe.steps or run.evaluates_at(step):
        began = time.monotonic()
        workers.refit(step)
        run.measure({"time/refit": time.monotonic() - began})


@stage
def evaluate(run: Run, workers: Workers, step: int) -> None:
    assert run.inputs.eval
    began = time.monotonic()
    if run.evaluation(step) is None:
        greedy = Sampling(1, run.recipe.rollout.max_new_tokens, 0.0)
        run.folder.evaluations.write(step, _generated(run, workers, step, run.evaluation_assignments(step), greedy))
    means = reward_means(_score(run, workers, run.folder.evaluations, step, run.inputs.eval).groups)
    run.measure({"eval/reward" + ("" if label == "mean" else f"/{label}"): mean for label, mean in means.items()})
    run.measure({"time/evaluate": time.monotonic() - began})


@stage
def commit(run: Run, workers: Workers, step: int) -> None:
    """Writes the step's metrics, and commits the checkpoint under way if it is written. The last step waits for it."""
    run.finish_step(step)
    is_last = step == run.recipe.steps
    if is_last:
        workers.begin_save(step)  # In case its trainer has died since.
    workers.commit_save(wait=is_last)


def _generated(run: Run, workers: Workers, version: int, assignments: list[Assignment], sampling: Sampling) -> Entry:
    began = time.monotonic()
    groups = workers.generate(version, assignments, sampling)
    return Entry(groups, Stamp(version, run.plan.fingerprint, seconds={"generate": time.monotonic() - began}))


def _score(run: Run, workers: Workers, journal: Journal, step: int, data: DataSet) -> Entry:
    entry = journal.read(step)
    assert entry
    if run.is_scored(entry):
        return entry
    began = time.monotonic()
    scores = iter(
        workers.score([(data.problems[g.problem_index], c.text) for g in entry.groups for c in g.completions])
    )
    groups = [
        replace(g, completions=tuple(replace(c, score=next(scores)) for c in g.completions)) for g in entry.groups
    ]
    seconds = entry.stamp.seconds | {"score": time.monotonic() - began}
    scored = Entry(groups, replace(entry.stamp, rewards=run.inputs.rewards.fingerprint, seconds=seconds))
    journal.write(step, scored)
    return scored
