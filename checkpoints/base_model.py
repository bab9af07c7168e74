"""The model that a run starts from: fetched once, pinned, and recognisable later."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from pydantic import BaseModel

from checkpoints.safetensors_index import INDEX, stored_tensors
from grpo.errors import BadInput, Damaged

# Everything but the weights that a published model takes over.
COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    "*processor_config.json",
    "LICENSE*",
    "NOTICE*",
)
_SAMPLED_BYTES = 4096


class SourceModel(BaseModel):
    name: str
    """A Hub name, or an absolute path."""
    commit: str | None
    """None for a local folder."""
    folder: Path
    fingerprint: str


def fetch_model(name: str, revision: str | None = None, *, weights: bool = True) -> SourceModel:
    """With `weights=False`, a Hub model's folder may hold only its config and tokenizer."""
    if not name.startswith("/"):
        folder = _download(name, revision, weights)
        _require_config(folder, name)
        return SourceModel(name=name, commit=folder.name, folder=folder, fingerprint=folder.name)
    folder = Path(name)
    if not folder.is_dir():
        raise BadInput(f"`model.name`: there is no folder {folder}.")
    if revision:
        raise BadInput(f"`model.revision` is for Hub models, and {folder} is a folder.")
    _require_config(folder, name)
    try:
        return SourceModel(name=name, commit=None, folder=folder, fingerprint=_fingerprint(folder))
    except Damaged as error:
        raise BadInput(f"`model.name`: {error}") from None


def companion_files(folder: Path) -> dict[str, Path]:
    """By their names within the folder."""
    files = sorted({file for pattern in COMPANIONS for file in folder.glob(pattern) if file.is_file()})
    return {str(file.relative_to(folder)): file for file in files}


def copy_files(files: Mapping[str, Path], target: Path) -> None:
    for name, file in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target / name)


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    from grpo.hub_client import downloading

    patterns = [*COMPANIONS, *(["model*.safetensors", INDEX] if weights else [])]
    with downloading(f"`model.name`: {name} is no folder here, and cannot be fetched from the Hub"):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


def _require_config(folder: Path, name: str) -> None:
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise BadInput(f"`model.name`: {name} has no readable config.json: {error}") from None
    if not isinstance(config, dict) or "model_type" not in config:
        raise BadInput(f"`model.name`: the config.json of {name} names no `model_type`.")
    if config.get("quantization_config"):
        raise BadInput(f"`model.name`: {name} is quantized. Training needs the model that it was made from.")


def _fingerprint(folder: Path) -> str:
    """Covers config, tokenizer and the middle of every tensor. Reading all weights would take minutes."""
    digest = hashlib.sha256()
    for file in companion_files(folder).values():
        digest.update(file.read_bytes())
    for name, tensor in sorted(stored_tensors(folder).items()):
        start = max(tensor.start, (tensor.start + tensor.end - _SAMPLED_BYTES) // 2)
        with tensor.file.open("rb") as stream:
            stream.seek(start)
            digest.update(f"{name}{tensor.shape}".encode() + stream.read(min(_SAMPLED_BYTES, tensor.end - start)))
    return digest.hexdigest()
