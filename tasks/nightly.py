"""Runs one case of a night and judges it, and shows the night in the Prefect UI."""

import base64
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from uuid import UUID

from prefect import get_client, get_run_logger, task
from prefect.artifacts import create_image_artifact, create_table_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.runtime import flow_run

from checkpoints.files import remove_folder, write_whole
from checkpoints.nightly import judge
from checkpoints.nightly.facts import changes, facts_of
from checkpoints.nightly.history import History, Night, Result
from checkpoints.nightly.summary import details, verdict_of
from checkpoints.pinned_model import PINNED
from checkpoints.report.charts import chart
from grpo.clock import awake
from grpo.config.recipe_files import dump_recipe
from grpo.config.suite import SuiteFile
from grpo.errors import NightFailed, Paused
from grpo.units import duration
from tasks.artifacts import as_text

_NIGHTS_DRAWN = 60


# A task, because on a retry Prefect would match a child flow that is called directly to an earlier one by its turn.
@task(task_run_name="case {name}", cache_policy=NO_CACHE, persist_result=False)
def run_case(file: SuiteFile, history: History, night: Night, name: str, train: Callable[[str, Path], None]) -> None:
    """Records a result, however the run ends, and then fails unless the case has passed, so that the UI shows it red.

    `train` takes the case's name and a recipe file.
    """
    case, attempt = next(case for case in file.suite.cases if case.name == name), night.next_attempt(name)
    run, earlier = night.run(name, attempt), history.before(night, name, partial(get_run_logger().warning, "%s"))
    good = [result for result in earlier if result.verdict == "passed"]
    recipe, recipe_file, began = None, night.path / name / f"recipe-{attempt}.yaml", awake()
    previous, pause = night.result(name), None
    try:
        run.logs.mkdir(parents=True)
        recipe = file.recipe_of(case, run.path)
        write_whole(recipe_file, dump_recipe(recipe.model_dump()), private=recipe != recipe.redacted())
        train(name, recipe_file)
        judgement = judge.of_finished_run(run, case, history, good)
    except (Exception, Paused) as error:
        judgement, pause = judge.of_stopped_run(run, error), error if isinstance(error, Paused) else None
    result = Result(
        night=night.name,
        case=name,
        attempt=attempt,
        recoveries=sum(event["event"] == "fault" for event in run.events.read()),
        seconds=awake() - began,
        facts=facts_of(run, recipe, file.path),
        reproduce=f"{file.command} --case {name}",
        earlier_verdicts=[*previous.earlier_verdicts, previous.verdict] if previous else [],
        **vars(judgement),
    )
    if good and result.verdict != "passed":
        result.last_good, result.changes = good[-1].night, changes(good[-1].facts, result.facts)
        result.failing_since = next((other.night for other in earlier if other.night > good[-1].night), night.name)
    night.record(result)
    # Weights stay for the first night of a failure and for the latest.
    failing = [other for other in earlier if not good or other.night > good[-1].night] if night.is_real else []
    for other in [*failing, result] if result.verdict == "passed" else failing[1:]:
        _prune(Night(history.path / other.night), other)
    if pause:  # The job that the night runs in is ending.
        raise pause
    if result.verdict != "passed":
        raise NightFailed(f"{name}: {verdict_of(result)}. {details(result)[0]}")


def _prune(night: Night, result: Result) -> None:
    for run in (night.run(result.case, attempt) for attempt in range(1, result.attempt + 1)):
        for folder in (run.checkpoints.folder, run.model, run.path / PINNED):
            if folder.exists():
                remove_folder(folder)


def show_night(history: History, night: Night, results: Sequence[Result]) -> None:
    """In place of what an earlier attempt of this flow run has shown."""
    with get_client(sync_client=True) as client:
        ours = ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[UUID(flow_run.id)]))
        while earlier := client.read_artifacts(artifact_filter=ours):
            for artifact in earlier:
                client.delete_artifact(artifact.id)
    rows = [
        {
            "case": as_text(result.case),
            "verdict": verdict_of(result),
            "time": duration(result.seconds),
            "details": "<br>".join(map(as_text, details(result))),
        }
        for result in results
    ]
    create_table_artifact(rows, description=f"Verdicts of {night.name}")
    for result in results:
        nights = [*history.before(night, result.case), result][-_NIGHTS_DRAWN:]
        lines = [{**other.values, "step": number} for number, other in enumerate(nights, 1)]
        for label in dict.fromkeys(label for other in nights for label in other.values):
            if picture := chart(lines, {label: f"{result.case}: {label}, by night"}, 640, 240):
                image = base64.b64encode(picture.encode()).decode()
                create_image_artifact(
                    f"data:image/svg+xml;base64,{image}", description=as_text(f"{result.case}: {label}")
                )
