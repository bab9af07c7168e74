"""The training flow. This is the whole algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from checkpoints.run_folder import evaluation_rewards, home_of
from flows.deployment_context import output_suffix, working_folder
from flows.durable import DurableFlow
from grpo.config.recipe_files import load_recipe, redacted_override
from tasks.display import Display
from tasks.opening import open_run
from tasks.publication import publish
from tasks.reservation import pausing_with_the_job, reserved_workers, stay_within_time_limit
from tasks.run import Run
from tasks.steps import checkpoint, commit, evaluate, generate, refit, score, teach, train


@dataclass(frozen=True)
class RunSummary:
    output: str
    steps: int
    evaluations: dict[int, float]
    published_to: list[str]
    paused: str | None = None
    """Why, if the run stopped short of its end for a time limit."""


class DiscreetFlow(DurableFlow):
    def serialize_parameters(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """What Prefect stores and shows. The flow itself gets the overrides as they were given."""
        shown = [*map(redacted_override, parameters.get("overrides", ()))]
        return super().serialize_parameters(parameters | {"overrides": shown})


@partial(DiscreetFlow, name="grpo")
def grpo(recipe: str, overrides: Sequence[str] = ()) -> RunSummary:
    """Post-trains a language model with GRPO. Running or retrying it again resumes.

    Args:
        recipe: A YAML file, or a built-in name such as quickstart.
        overrides: Changes to the recipe, such as optimizer.lr=1e-6.
    """
    return run_recipe(recipe, overrides)


def run_recipe(recipe: str, overrides: Sequence[str]) -> RunSummary:
    workdir = working_folder()
    settings = load_recipe(recipe, overrides, workdir=workdir, output_suffix=output_suffix())
    with open_run(settings, home_of(recipe, workdir)) as run, Display(run) as display, pausing_with_the_job(run):
        if run.remaining_steps():
            _train(run, display)
        publish(run)
    published_to = [publication.to for publication in run.log.record.publications]
    paused = run.log.record.cause if run.log.record.state == "paused" else None
    return RunSummary(settings.output, run.log.record.step, evaluation_rewards(run.log.metrics), published_to, paused)


def _train(run: Run, display: Display) -> None:
    with reserved_workers(run) as workers:
        for step in run.remaining_steps():
            while run.rollouts.are_needed(step):
                generate(run, workers, step=step)
                score(run, workers, step=step)
            if step:  # Step 0 is only the first evaluation.
                if run.rollouts.lacking_teacher_scores(step):
                    teach(run, workers, step=step)
                train(run, workers, step=step)
                if run.schedule.generates_ahead_at(step):  # With staleness, they were sampled meanwhile.
                    generate(run, workers, step=step + 1)
                if run.schedule.checkpoints_at(step):
                    checkpoint(run, workers, step=step)
                refit(run, workers, step=step)
            if run.schedule.evaluates_at(step):
                evaluate(run, workers, step=step)
            commit(run, workers, step=step)
            display.refresh()
            stay_within_time_limit(run, workers, step)
