"""Writes a trainer's state into a checkpoint that is yet to be committed."""

from dataclasses import dataclass
from pathlib import Path

import torch

from checkpoints.base_model import companion_files, copy_files
from checkpoints.files import record_files, writing_to
from checkpoints.publishing.export import export
from checkpoints.publishing.own_checkpoint import from_checkpoint
from checkpoints.safetensors_index import stored_tensors
from checkpoints.store import Manifest
from checkpoints.tensor_files import write_dcp


@dataclass(frozen=True)
class Snapshot:
    """Copies in host memory, so that training can go on while they are written."""

    weights: dict[str, torch.Tensor]
    """In fp32, under the names in the base model's files."""
    optimizer: dict[str, torch.Tensor]


def write_checkpoint(snapshot: Snapshot, scratch: Path, draft: Manifest) -> Manifest:
    """Returns `draft` with what only the writer knows."""
    dtypes = {name: tensor.dtype for name, tensor in stored_tensors(draft.model.folder).items()}
    manifest = draft.model_copy(update={"source_dtypes": dtypes})
    with writing_to(scratch.parent):
        scratch.mkdir(parents=True)
        copy_files(companion_files(draft.model.folder), scratch / "base")
        write_dcp(snapshot.weights, scratch / "weights")
        write_dcp(snapshot.optimizer, scratch / "optimizer")
        if draft.recipe.checkpoint.consolidated:
            export(from_checkpoint(scratch, manifest), scratch / "model", draft.recipe.publish)
    return manifest.model_copy(update={"files": record_files(scratch)})
