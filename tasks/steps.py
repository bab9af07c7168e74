"""The stages of a step. Each looks in the run folder before it computes, so it is safe to repeat."""

from prefect import get_run_logger

from grpo.algorithm.evaluation_metrics import evaluation_metrics
from grpo.algorithm.evaluations import conditions, step_in_words
from grpo.algorithm.metrics import has_learned_its_task, stall_warning
from grpo.clock import awake
from grpo.errors import BadInput, some_of
from tasks.run import Run
from tasks.stage import stage
from tasks.workers import Workers


@stage
def generate(run: Run, workers: Workers, *, step: int) -> None:
    """Adds a round to the step's rollouts, unless the last one is still to be scored."""
    workers.pipeline.generate(run.rollouts, step)


@stage
def score(run: Run, workers: Workers, *, step: int) -> None:
    _generate_ahead(run, workers, step)
    workers.pipeline.score(run.rollouts, step)


@stage
def teach(run: Run, workers: Workers, *, step: int) -> None:
    """Adds the teacher's log-probabilities to the step's rollouts."""
    workers.pipeline.teach(run.rollouts, step)


@stage
def train(run: Run, workers: Workers, *, step: int) -> None:
    if run.log.record.step >= step:
        return
    _generate_ahead(run, workers, step)
    workers.compactions.begin()
    began = awake()
    trained = workers.recovery.train(step)
    seconds = awake() - began - trained["time/refit"] - trained.get("time/checkpoint", 0)
    metrics: dict[str, object] = {**trained, "time/train": seconds, **workers.pipeline.take_occupancy()}
    if entry := run.rollouts.entry(step):
        metrics |= run.rollouts.metrics_of(step, entry)
        run.rollouts.note_solved(step, entry)
        metrics |= {f"time/{name}": seconds for name, seconds in entry.stamp.seconds.items()}
    else:
        metrics["skipped"] = True
    run.log.update(step=step, step_metrics=metrics)


@stage
def checkpoint(run: Run, workers: Workers, *, step: int) -> None:
    began = awake()
    workers.recovery.begin_save(step)
    run.log.add_seconds("checkpoint", awake() - began)


@stage
def refit(run: Run, workers: Workers, *, step: int) -> None:
    if run.schedule.refits_at(step):
        began = awake()
        if run.plan.shares_weights and step == run.schedule.next_refit(0):
            get_run_logger().info("The generator uses the trainer's own weights, so there is nothing to move.")
        workers.pipeline.end_generating(run.rollouts)
        workers.recovery.refit(step)
        run.log.add_seconds("refit", awake() - began)


@stage
def evaluate(run: Run, workers: Workers, *, step: int) -> None:
    began = awake()
    workers.pipeline.generate(run.evaluations, step)
    workers.pipeline.score(run.evaluations, step)
    workers.pipeline.teach(run.evaluations, step)
    workers.compactions.begin()
    entry = run.evaluations.entry(step)
    assert entry
    series = run.log.record.evaluation_series.index(conditions(run.recipe, run.inputs.fingerprints))
    results = evaluation_metrics(entry.summaries, series, run.inputs.data.trained_on, run.recipe)
    if (metric := run.recipe.publish.metric) and not any(metric in line for line in (results, *run.log.metrics)):
        raise BadInput(f"`publish.metric` is {metric}, and the evaluation gives only {some_of(results, 30)}.")
    run.log.measure(results)
    run.log.measure({"time/evaluate": awake() - began})


@stage
def commit(run: Run, workers: Workers, *, step: int) -> None:
    """Writes the step's metrics. The last step also waits for its checkpoint."""
    if run.log.finish_step(step):
        get_run_logger().info("%s", step_in_words(run.log.metrics[-1], run.recipe.steps))
        _remark_on_a_stall(run)
    workers.saves.add_results(step)
    run.require_gates_to_hold()
    workers.compactions.clean_up()
    if is_last := step == run.recipe.steps:
        if step:
            workers.recovery.begin_save(step)  # In case its trainer has died since.
        workers.compactions.finish()
        run.folder.rollouts.backlog.remove()
    workers.saves.finish(wait=is_last)


def _remark_on_a_stall(run: Run) -> None:
    lines, recipe = run.log.metrics, run.recipe
    if recipe.teacher or recipe.algorithm.advantage or not (warning := stall_warning(lines)):
        return
    entry = run.rollouts.entry(lines[-1]["step"])
    if not has_learned_its_task(lines, entry.summaries if entry else [], recipe):
        run.log.warn(warning)
    elif not any(event["event"] == "solved" for event in run.folder.events.read()):
        message = "The model now solves every prompt that it is given. To teach it more, it needs harder ones."
        run.log.tell("solved", message, step=lines[-1]["step"])


def _generate_ahead(run: Run, workers: Workers, step: int) -> None:
    """Sets the engines to work on the next steps. Their `generate` waits for the result."""
    if run.schedule.overlaps and step < run.recipe.steps:
        workers.pipeline.begin_generating(run.rollouts, step + 1)
