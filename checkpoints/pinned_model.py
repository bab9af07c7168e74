"""A run's own copy of a base model that grpoflow has published, and so may replace or delete."""

import os
import shutil
from pathlib import Path

from checkpoints.base_model import SourceModel, companion_files, copy_files, fetch_model
from checkpoints.files import whole_folder
from checkpoints.publishing.receipt import RECEIPT
from checkpoints.safetensors_index import INDEX, stored_tensors
from grpo.errors import BadInput

PINNED = "base-model"


def pin(model: SourceModel, run: Path) -> SourceModel:
    """The weights are hard links where the file system allows, and take no space until the original goes."""
    if model.commit or not (model.folder / RECEIPT).exists():
        return model
    if known := pinned(model, run):
        return known
    with whole_folder(run / PINNED) as scratch:
        listings = {name: model.folder / name for name in (RECEIPT, INDEX) if (model.folder / name).exists()}
        copy_files(companion_files(model.folder) | listings, scratch)
        for shard in {tensor.file for tensor in stored_tensors(model.folder).values()}:
            try:
                os.link(shard, scratch / shard.name)
            except OSError:
                shutil.copyfile(shard, scratch / shard.name)
        if fetch_model(str(scratch)).fingerprint != model.fingerprint:
            raise BadInput(f"`model.name`: {model.name} was replaced while the run started. Start it again.")
    return model.model_copy(update={"folder": run / PINNED})


def pinned(model: SourceModel, run: Path) -> SourceModel | None:
    """That model, if the run folder has a copy of it."""
    folder = (run / PINNED).absolute()
    if folder.is_dir() and fetch_model(str(folder)).fingerprint == model.fingerprint:
        return model.model_copy(update={"folder": folder})
    return None
