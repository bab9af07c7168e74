"""The stages of a step. Each looks in the run folder before it computes, so it is safe to repeat."""

import time
from dataclasses import replace

from prefect import get_run_logger

from checkpoints.journal import Entry, Journal
from checkpoints.run import Run
from gpu.scorers.scorer import ToScore
from gpu.workers.stages import Workers
from grpo.algorithm.batch import rounds_in
from grpo.algorithm.evaluations import evaluation_metrics
from grpo.algorithm.metrics import rollout_metrics, stall_warning
from grpo.algorithm.rollouts import Sampling
from grpo.data.data_set import DataSet
from grpo.rewards.arguments import Reply, ScoringContext
from tasks.stage import stage


@stage
def generate(run: Run, workers: Workers, step: int) -> None:
    """Adds a round to the step's entry, unless the last one is still to be scored."""
    entry = run.rollouts(step) or Entry([], run.stamp(run.sampling_version(step), run.plan.fingerprint))
    if run.unscored(entry):
        return
    groups, seconds = workers.generate(
        entry.stamp.version, run.assignments(step, rounds_in(entry.groups)), _sampling(run)
    )
    run.folder.rollouts.write(step, Entry(entry.groups + groups, entry.stamp.having_spent("generate", seconds)))


@stage
def score(run: Run, workers: Workers, step: int) -> None:
    _generate_ahead(run, workers, step)
    rollout, data = run.recipe.rollout, run.inputs.data.train
    context = ScoringContext(step, run.recipe.steps, rollout.max_new_tokens, (step - 1) * rollout.prompts / len(data))
    _score(run, workers, run.folder.rollouts, data, context)


@stage
def train(run: Run, workers: Workers, step: int) -> None:
    if run.record.step >= step:
        return
    _generate_ahead(run, workers, step)
    began = time.monotonic()
    trained = {"time/refit": 0.0} | workers.train(step)
    seconds = time.monotonic() - began - trained["time/refit"] - trained.get("time/checkpoint", 0)
    metrics: dict[str, object] = {**trained, "time/train": seconds}
    if entry := run.rollouts(step):
        metrics |= rollout_metrics(entry.groups)
        metrics |= {f"time/{name}": seconds for name, seconds in entry.stamp.seconds.items()}
    else:
        metrics["skipped"] = True
    run.update(step=step, step_metrics=metrics)


@stage
def checkpoint(run: Run, workers: Workers, step: int) -> None:
    began = time.monotonic()
    workers.begin_save(step)
    run.add_seconds("checkpoint", time.monotonic() - began)


@stage
def refit(run: Run, workers: Workers, step: int) -> None:
    if step + run.recipe.rollout.staleness < run.recipe.steps or run.evaluates_at(step):
        began = time.monotonic()
        if run.plan.shares_weights:
            get_run_logger().info("The generator uses the trainer's own weights, so there is nothing to move.")
        workers.refit(step)
        run.add_seconds("refit", time.monotonic() - began)


@stage
def evaluate(run: Run, workers: Workers, step: int) -> None:
    assert run.inputs.data.eval
    began, settings = time.monotonic(), run.recipe.evaluate
    limit = settings.max_new_tokens or run.recipe.rollout.max_new_tokens
    if run.evaluation(step) is None:
        sampling = Sampling(settings.samples, limit, settings.temperature, settings.top_p, settings.top_k)
        groups, seconds = workers.generate(step, run.evaluation_assignments(step), sampling)
        stamp = run.stamp(step, run.plan.evaluation_fingerprint).having_spent("generate", seconds)
        run.folder.evaluations.write(step, Entry(groups, stamp))
    entry = _score(
        run, workers, run.folder.evaluations, run.inputs.data.eval, ScoringContext(step, run.recipe.steps, limit)
    )
    run.measure(evaluation_metrics(entry.groups, run.evaluation_series, run.inputs.data.trained_on))
    run.measure({"time/evaluate": time.monotonic() - began})


@stage
def commit(run: Run, workers: Workers, step: int) -> None:
    """Writes the step's metrics, and commits the checkpoint under way if it is written. The last step waits for it."""
    if run.finish_step(step) and (warning := stall_warning(run.metrics)):
        run.warn(warning)
    run.require_gates_to_hold()
    is_last = step == run.recipe.steps
    if is_last:
        workers.begin_save(step)  # In case its trainer has died since.
    workers.saves.commit(wait=is_last)


def _sampling(run: Run) -> Sampling:
    settings = run.recipe.rollout
    return Sampling(settings.group, settings.max_new_tokens, settings.temperature, settings.top_p, settings.top_k)


def _generate_ahead(run: Run, workers: Workers, step: int) -> None:
    """Sets the generator to work on the next step. That step's `generate` collects the result."""
    if run.needs_rollouts_ahead(step):
        workers.begin_generating(run.sampling_version(step + 1), run.assignments(step + 1, 0), _sampling(run))


def _score(run: Run, workers: Workers, journal: Journal, data: DataSet, context: ScoringContext) -> Entry:
    entry = journal.read(context.step)
    assert entry
    pending, began = run.unscored(entry), time.monotonic()
    if not pending:
        return entry
    scored = workers.score(
        [
            ToScore(
                f"{journal.folder.name} {group.id} {group.problem_index}",
                data[group.problem_index],
                [Reply(c.text, c.ids, c.truncated, c.episode, c.begins_in_reasoning) for c in group.completions],
            )
            for group in pending
        ],
        context,
    )
    groups = entry.groups[: -len(pending)] + [
        replace(group, completions=tuple(replace(c, score=s) for c, s in zip(group.completions, scores, strict=True)))
        for group, scores in zip(pending, scored.scores, strict=True)
    ]
    stamp = replace(
        entry.stamp.having_spent("score", time.monotonic() - began),
        rewards=run.inputs.rewards.fingerprint,
        scored=len(groups),
    )
    entry = Entry(groups, stamp)
    journal.write(context.step, entry)
    run.folder.score_log.unlink(missing_ok=True)
    for warning in scored.warnings:
        run.warn(warning)
    return entry
