"""Writes a trainer's state into a checkpoint that is yet to be committed."""

from dataclasses import dataclass
from pathlib import Path

import torch

from checkpoints.files import FileRecord, record_file, record_files, sync, writing_to
from checkpoints.model_files import companion_files, copy_files
from checkpoints.publishing.export import export
from checkpoints.publishing.own_checkpoint import from_checkpoint
from checkpoints.safetensors_index import stored_tensors
from checkpoints.store import Manifest
from checkpoints.tensor_files import join_dcp, write_dcp_share

_PARTS = ("weights", "optimizer")


@dataclass(frozen=True)
class Snapshot:
    """A rank's share of the tensors, in host memory, so that the run goes on while they are written."""

    weights: dict[str, torch.Tensor]
    """In fp32, under the names in the base model's files."""
    optimizer: dict[str, torch.Tensor]


def write_share(snapshot: Snapshot, scratch: Path, rank: int) -> dict[str, FileRecord]:
    """Each rank writes and hashes files of its own."""
    with writing_to(scratch.parent):
        files = [file for part in _PARTS for file in write_dcp_share(getattr(snapshot, part), scratch / part, rank)]
        for file in files:
            sync(file)
        return {str(file.relative_to(scratch)): record_file(file) for file in files}


def join_shares(scratch: Path, draft: Manifest) -> Manifest:
    """`draft` lists the files of the shares. Returns it with the rest."""
    dtypes = {name: tensor.dtype for name, tensor in stored_tensors(draft.model.folder).items()}
    manifest = draft.model_copy(update={"source_dtypes": dtypes})
    with writing_to(scratch.parent):
        copy_files(companion_files(draft.model.folder), scratch / "base")
        for part in _PARTS:
            join_dcp(scratch / part, draft.recipe.trainer.workers)
        if draft.recipe.checkpoint.consolidated:
            settings = draft.recipe.publish
            model = from_checkpoint(scratch, manifest, adapter=settings.adapter)
            export(model, scratch / "model", settings, None, may_load=False)  # Training goes on in this process.
    return manifest.model_copy(update={"files": record_files(scratch, draft.files)})
