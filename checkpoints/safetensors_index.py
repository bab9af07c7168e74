"""Which tensors a Hugging Face folder holds, and where. It reads headers only, and needs no torch."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from checkpoints.files import leaves_folder
from grpo.errors import Damaged, some_of

INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    """As safetensors spells it, such as BF16."""
    shape: tuple[int, ...]
    start: int
    end: int


def stored_tensors(folder: Path, single_file: str = SINGLE_FILE) -> dict[str, StoredTensor]:
    # transformers also prefers the single file.
    if (folder / single_file).exists():
        return _header(folder / single_file)
    if not (folder / INDEX).exists():
        raise Damaged(f"{folder} has no weights: neither {single_file} nor {INDEX}.")
    weight_map = _weight_map(folder / INDEX)
    headers = {}
    for shard in sorted(set(weight_map.values())):
        if leaves_folder(shard):
            raise Damaged(f"{folder / INDEX} points outside its folder, to {shard}.")
        if not (folder / shard).is_file():
            raise Damaged(f"{folder} is missing the shard {shard}, which its index names.")
        headers[shard] = _header(folder / shard)
    if absent := [name for name, shard in weight_map.items() if name not in headers[shard]]:
        raise Damaged(f"{folder} is missing tensors that its index names: {some_of(absent)}.")
    return {name: headers[shard][name] for name, shard in weight_map.items()}


def _weight_map(index: Path) -> dict[str, str]:
    try:
        weight_map = {name: str(shard) for name, shard in json.loads(index.read_bytes())["weight_map"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged(f"{index} is no index of shards: {error!r}.") from None
    if not weight_map:
        raise Damaged(f"{index.parent} has no weights: its index is empty.")
    return weight_map


def _header(file: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(file, "numpy"):  # It checks that the header covers the file exactly.
            pass
    except (SafetensorError, OSError) as error:
        raise Damaged(f"The shard {file} is cut short or damaged: {error}.") from None
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            file, entry["dtype"], tuple(entry["shape"]), *(8 + length + at for at in entry["data_offsets"])
        )
        for name, entry in header.items()
    }
