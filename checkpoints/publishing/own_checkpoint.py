"""A grpoflow checkpoint as something to publish."""

from pathlib import Path

from checkpoints.base_model import companion_files, fetch_model
from checkpoints.publishing.card import trained_card
from checkpoints.publishing.export import Publishable
from checkpoints.store import Manifest
from checkpoints.tensor_files import SAFETENSORS_DTYPES, DcpFolder, SafetensorsFolder, TensorSource
from grpo.errors import BadInput, some_of


def from_checkpoint(folder: Path, manifest: Manifest) -> Publishable:
    trained = DcpFolder(folder / "weights")
    sources: list[TensorSource] = [trained]
    if untrained := manifest.source_dtypes.keys() - trained.described.keys():
        base = fetch_model(manifest.model.name, manifest.model.commit)
        if base.fingerprint != manifest.model.fingerprint:
            raise BadInput(f"{base.name} has changed since training, and {some_of(untrained)} must come from it.")
        sources.append(SafetensorsFolder(base.folder))
    dtypes = {name: SAFETENSORS_DTYPES[dtype] for name, dtype in manifest.source_dtypes.items()}
    return Publishable(folder, dtypes, sources, companion_files(folder / "base"), trained_card(manifest), manifest.step)
