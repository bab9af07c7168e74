"""Publishes a model to a destination."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from checkpoints.publishing.destinations import destination
from checkpoints.publishing.export import export, exported_bytes
from checkpoints.publishing.origins import find_model
from checkpoints.publishing.ownership import Claim
from checkpoints.publishing.publishable import Publishable
from checkpoints.run_folder import Publication, RunFolder, run_holding
from checkpoints.store import is_checkpoint, read_manifest
from grpo.config.recipe import Publish
from grpo.errors import BadInput, PermanentError, StorageFailed


def deliver(model: Publishable, to: str, settings: Publish, claim: Claim) -> Publication:
    place = destination(to, claim, private=settings.private)
    if lack := place.lack_of_space(exported_bytes(model, settings)):
        raise StorageFailed(lack)
    proofs: list[str] = []
    publication = place.deliver(lambda folder: proofs.append(export(model, folder, settings, claim.owner)), model.step)
    return publication.model_copy(update={"remarks": model.remarks, "proof": proofs[-1]})


def settings_for(path: Path, to: str | None, given: dict[str, Any]) -> Publish:
    """What is not `given` is as in the recipe that the model was trained with."""
    record = run.require_record() if (run := run_holding(path)) else None
    recipe = record.recipe if record else read_manifest(path).recipe if is_checkpoint(path) else None
    stored = recipe.publish if recipe else Publish()
    if to is None and stored.to is None:
        raise BadInput("Say where the model is to go: a folder, or hf://OWNER/NAME.")
    # Each of these is the user's word on one destination, and not on others.
    withheld = {"replace": False} | ({} if to in (None, stored.to) else {"private": True})
    return stored.model_copy(update=withheld | {"to": to or stored.to} | given)


def publish_path(path: Path, to: str, checkpoint: str | None, settings: Publish) -> Publication:
    run = run_holding(path)
    claim = _claim(run, to, settings) if run else Claim.of_folder(path, replaces=settings.replace)
    destination(to, claim, private=settings.private).require_ready()
    publication = deliver(
        find_model(path, checkpoint, adapter=settings.adapter, metric=settings.metric), to, settings, claim
    )
    if run is None:
        return publication
    try:
        with run.locked():
            record = run.require_record()
            run.write_record(record.model_copy(update={"publications": record.publications_with(publication)}))
    except PermanentError as fault:  # A run that is still training, or someone else's folder.
        publication.remarks.append(f"It is not recorded in run.json. {fault}")
    return publication


def _claim(run: RunFolder, to: str, settings: Publish) -> Claim:
    run.require_not_the_originals(record := run.require_record(), to, replaces=settings.replace)
    claim = Claim.of_run(record, to, replaces=settings.replace)
    return replace(claim, replaces=True) if Path(to).resolve() == run.model.resolve() else claim
