from contextlib import suppress
from pathlib import Path

from checkpoints.files import writing_to
from checkpoints.run_folder import RunFolder, home_of
from flows.commands.status import failed_worker_lines, results_lines
from flows.embedded import PrefectSession
from flows.progress import showing_progress
from flows.terminal import noise_sent_to, say
from gpu.preflight.preflight import preflight
from grpo.config.recipe_files import load_recipe
from grpo.errors import Paused, RetriesSpent, Unavailable


def main(recipe: str, overrides: list[str]) -> None:
    settings = load_recipe(recipe, overrides)
    folder = RunFolder(Path(settings.output))
    if folder.is_in_use():
        raise folder.in_use_error()
    say(
        f"Run folder: {folder.path}",
        "Checking the recipe, and fetching the model and the data if they are not here yet.",
    )
    with PrefectSession() as prefect:
        with suppress(Unavailable):  # The flow asks again, with retries.
            preflight(settings, home_of(recipe, Path.cwd()))
        with writing_to(folder.logs):
            folder.logs.mkdir(parents=True, exist_ok=True)
            (folder.logs / "flow.log").touch()
        try:
            with (
                noise_sent_to(folder.logs / "flow.log") as terminal,
                showing_progress(folder, settings.steps, terminal),
            ):
                from flows.training import grpo

                summary = prefect.run(lambda: grpo(recipe, overrides))
        except RetriesSpent as fault:
            fault.add_note("\n".join([*failed_worker_lines(folder), f"All logs are in {folder.logs}."]))
            raise
    if summary.paused:
        raise Paused(summary.paused)
    say(
        *results_lines(folder),
        f"Finished {summary.steps} steps." if settings.steps else f"Samples: {folder.evaluations.path(0)}",
    )
    for place in summary.published_to:
        say(f"Model: {place}")
    say(f"Report: {folder.report}")
