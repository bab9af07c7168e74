"""The one check that stands before every destination."""

from pathlib import Path

from checkpoints.safetensors_index import stored_tensors
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames, empty_model
from grpo.errors import Damaged

_VALUES_AT_ONCE = 2**22


def require_loadable(folder: Path, called: str | None = None) -> int:
    """Raises `Damaged` unless `folder` is a whole model. Returns how many tensors it holds."""
    called = called or str(folder)
    if not (folder / "config.json").is_file():
        raise Damaged(f"{called} has no config.json.")
    for shard in {tensor.file for tensor in stored_tensors(folder).values()}:
        if not shard.resolve().is_relative_to(_home_of(folder)):
            raise Damaged(f"The shard {shard} is a link to a file outside its folder.")
    weights = SafetensorsFolder(folder)
    try:
        architecture = empty_model(folder)
    except Exception as error:  # transformers has no one class for a config that it cannot use.
        cause = str(error).partition("\n")[0]
        raise Damaged(f"{called} has a config.json that describes no causal language model: {cause}") from None
    try:
        TensorNames(architecture, weights.described)
    except Damaged as damage:
        raise Damaged(f"{called} would not load: {damage}.") from None
    for name in weights.described:
        if not all(piece.isfinite().all() for piece in weights.read(name).flatten().split(_VALUES_AT_ONCE)):
            raise Damaged(f"{called} is broken: {name} holds a NaN or an infinity.")
    return len(weights.described)


def _home_of(folder: Path) -> Path:
    """In the Hub's cache, a snapshot's files are links into the cache's own store."""
    folder = folder.resolve()
    return folder.parents[2] if folder.parent.name == "snapshots" else folder
