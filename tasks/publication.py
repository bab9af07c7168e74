"""Publication as tasks: the last stage of a run, and on its own. They import torch only when they run."""

from pathlib import Path

from checkpoints.run import Run
from checkpoints.run_folder import Publication
from grpo.recipe import Publish
from tasks.stage import stage


@stage
def publish(run: Run) -> None:
    settings, folder = run.recipe.publish, run.folder
    if not settings.enabled or (run.record.state == "completed" and folder.model.exists()):
        return
    from checkpoints.publishing.delivery import deliver
    from checkpoints.publishing.origins import from_run

    # Opening the run made sure of the last checkpoint. An older one must never stand in for it here.
    model = from_run(
        folder, str(run.recipe.steps) if settings.checkpoint == "last" else "best", adapter=settings.adapter
    )
    for to in filter(None, (str(folder.model), settings.to)):
        run.update(publications=run.record.publications_with(deliver(model, to, settings)))


def publish_folder(path: Path, to: str, checkpoint: str | None, settings: Publish) -> Publication:
    from checkpoints.publishing.delivery import publish_path

    return publish_path(path, to, checkpoint, settings)
