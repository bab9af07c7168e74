"""A checkpoint as `model.name` or as a teacher. The run that is given one writes it out as an ordinary model."""

import hashlib
from pathlib import Path

from checkpoints.base_model import SourceModel
from checkpoints.publishing.lineage import lineage_of
from checkpoints.store import verify_checkpoint
from grpo.config.recipe import Publish
from grpo.errors import BadInput, Damaged


def described_checkpoint(folder: Path) -> SourceModel:
    try:
        manifest = verify_checkpoint(folder, hashes=False)
    except Damaged as damage:
        raise BadInput(f"`model.name`: {damage}") from None
    hashes = sorted((name, file.sha256) for name, file in manifest.files.items())
    is_narrow = (manifest.dtype or manifest.recipe.model.dtype) == "bfloat16"
    return SourceModel(
        name=str(folder),
        commit=None,
        folder=folder / "base",
        fingerprint=hashlib.sha256(repr((hashes, manifest.model.fingerprint)).encode()).hexdigest(),
        lineage=lineage_of(manifest),
        is_published=True,
        checkpoint_dtype="bfloat16" if is_narrow else "float32",
    )


def write_model(checkpoint: Path, target: Path) -> None:
    """With the values that its run computed with, as a publication has them."""
    from checkpoints.publishing.export import export
    from checkpoints.publishing.origins import find_model

    export(find_model(checkpoint), target, Publish(), owner=None, may_load=False)
