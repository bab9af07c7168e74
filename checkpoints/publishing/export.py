"""Turns tensors from anywhere into a Hugging Face tree, one shard at a time."""

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from checkpoints.model_files import ADAPTER_WEIGHTS, copy_files
from checkpoints.publishing.gate import require_loadable, require_tokenizer
from checkpoints.publishing.proof import prove
from checkpoints.publishing.publishable import Publishable
from checkpoints.publishing.receipt import write_receipt
from checkpoints.safetensors_index import INDEX, SINGLE_FILE
from grpo.config.recipe import Publish
from grpo.errors import BadInput, Damaged

_DTYPE_KEYS = ("dtype", "torch_dtype")


def export(model: Publishable, folder: Path, settings: Publish, owner: str | None, *, may_load: bool = True) -> str:
    """Returns its proof. Raises `Damaged` if that or the gate fails, so `folder` should be a scratch folder."""
    if settings.adapter and not model.is_adapter:
        raise BadInput(f"{model.origin} holds no adapter to publish. Only a run with `model.lora` has one.")
    folder.mkdir(exist_ok=True)
    copy_files(model.companions, folder)
    for name, text in (model.written | {"README.md": model.card}).items():
        (folder / name).write_text(text, encoding="utf-8")
    described = _described(model, settings)
    if not model.is_adapter:
        changed = {name: described[name] for name in (described if settings.dtype != "auto" else model.computed)}
        # Its files may then be in fp32, under the config of the original.
        is_converted = bool(model.manifest and model.manifest.model.is_converted)
        _declare_dtype(folder / "config.json", {} if settings.dtype == "source" and not is_converted else changed)
    # PEFT reads no shards.
    limit, single = (math.inf, ADAPTER_WEIGHTS) if model.is_adapter else (settings.shard_megabytes * 1e6, SINGLE_FILE)
    _write_weights(model, described, folder, limit, single)
    tensors: int | None = require_loadable(folder, called=f"The model from {model.origin}")
    proof = prove(model, folder, may_load=may_load)
    try:
        require_tokenizer(folder)
    except Damaged:  # A model may be published without one.
        tensors = None
    write_receipt(folder, model.step, owner, model.lineage, tensors)
    return proof


def exported_bytes(model: Publishable, settings: Publish) -> int:
    companions = sum(file.stat().st_size for file in model.companions.values())
    return companions + sum(tensor.nbytes for tensor in _described(model, settings).values())


def _described(model: Publishable, settings: Publish) -> dict[str, torch.Tensor]:
    return {name: model.described(name).to(dtype) for name, dtype in sorted(model.dtypes_as(settings.dtype).items())}


def _write_weights(
    model: Publishable, described: dict[str, torch.Tensor], folder: Path, limit: float, single_file: str
) -> None:
    shards = list(_shards(described, limit))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = single_file if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file({name: model.stored(name, described[name].dtype) for name in names}, folder / file, {"format": "pt"})
        # safetensors leaves a file that only its owner can read.
        shutil.copymode(folder / "README.md", folder / file)
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(t.nbytes for t in described.values())}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=1))


def _shards(described: dict[str, torch.Tensor], limit: float) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in described.items():
        if names and size + tensor.nbytes > limit:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names


def _declare_dtype(config_file: Path, tensors: dict[str, torch.Tensor]) -> None:
    """That of the largest of the tensors, if there are any. Loaders cast every tensor to it."""
    largest = max((t for t in tensors.values() if t.is_floating_point()), key=torch.numel, default=None)
    dtype = None if largest is None else str(largest.dtype).removeprefix("torch.")

    def declared(config: dict[str, Any]) -> dict[str, Any]:
        return {
            key: (dtype or value) if key in _DTYPE_KEYS else declared(value) if isinstance(value, dict) else value
            for key, value in config.items()
            if not (key == "_name_or_path" and str(value).startswith("/"))  # A path on someone's machine.
        }

    config = json.loads(config_file.read_bytes())
    wanted = declared(config) | ({"dtype": dtype} if dtype and config.keys().isdisjoint(_DTYPE_KEYS) else {})
    if wanted != config:
        config_file.write_text(json.dumps(wanted, indent=2) + "\n")
