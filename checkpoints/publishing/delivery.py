"""Publishes a model to a destination."""

from pathlib import Path

from checkpoints.publishing.destinations import destination
from checkpoints.publishing.export import Publishable, export, exported_bytes
from checkpoints.publishing.origins import find_model
from checkpoints.run_folder import Publication, RunFolder
from grpo.errors import LastingFault, StorageFailed
from grpo.recipe import Publish


def deliver(model: Publishable, to: str, settings: Publish) -> Publication:
    place = destination(to, private=settings.private)
    if lack := place.lack_of_space(exported_bytes(model, settings)):
        raise StorageFailed(lack)
    publication = place.deliver(lambda folder: export(model, folder, settings), model.step)
    return publication.model_copy(update={"remarks": model.remarks})


def publish_path(path: Path, to: str, checkpoint: str | None, settings: Publish) -> Publication:
    destination(to, private=settings.private).require_ready()
    publication = deliver(find_model(path, checkpoint, adapter=settings.adapter), to, settings)
    run = RunFolder(path.parent.parent if path.parent.name == "checkpoints" else path)
    if not run.record_file.exists():
        return publication
    try:
        with run.locked():
            record = run.require_record()
            run.write_record(record.model_copy(update={"publications": record.publications_with(publication)}))
    except LastingFault as fault:  # A run that is still training, or someone else's folder.
        publication.remarks.append(f"It is not recorded in run.json. {fault}")
    return publication
