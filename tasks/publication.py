"""Publication as tasks: the last stage of a run, and on its own. They import torch only when they run."""

from pathlib import Path
from typing import Any

from prefect import get_run_logger

from checkpoints.publishing.ownership import Claim
from checkpoints.run_folder import Publication
from tasks.run import Run
from tasks.stage import stage


@stage
def publish(run: Run) -> None:
    settings, folder = run.recipe.publish, run.folder
    if not (settings.enabled and run.recipe.steps) or (run.log.record.state == "completed" and folder.model.exists()):
        return
    from checkpoints.publishing.delivery import deliver
    from checkpoints.publishing.origins import from_run

    # Opening the run made sure of the last checkpoint. An older one must never stand in for it here.
    model = from_run(
        folder, str(run.recipe.steps) if settings.checkpoint == "last" else "best", adapter=settings.adapter
    )
    for to, replaces in [(str(folder.model), True), *([(settings.to, settings.replace)] if settings.to else [])]:
        publication = deliver(model, to, settings, Claim.of_run(run.log.record, to, replaces=replaces))
        run.log.update(publications=run.log.record.publications_with(publication))
        get_run_logger().info("Published step %s to %s. %s", publication.step, to, publication.proof)
    run.log.update(may_replace=None)
    for remark in model.remarks:
        run.log.warn(remark)


def publish_folder(path: Path, to: str | None, checkpoint: str | None, given: dict[str, Any]) -> Publication:
    from checkpoints.publishing.delivery import publish_path, settings_for

    settings = settings_for(path, to, given)
    assert settings.to
    return publish_path(path, settings.to, checkpoint, settings)
