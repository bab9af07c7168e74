"""Turns tensors from anywhere into a Hugging Face tree, one shard at a time."""

import json
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save_file

from checkpoints import adapters
from checkpoints.base_model import copy_files
from checkpoints.publishing.gate import require_loadable
from checkpoints.publishing.receipt import write_receipt
from checkpoints.safetensors_index import INDEX, SINGLE_FILE
from checkpoints.tensor_files import TensorSource
from grpo.errors import BadInput
from grpo.recipe import Publish


@dataclass(frozen=True)
class Publishable:
    origin: Path
    dtypes: dict[str, torch.dtype]
    """The tensors to publish, each with the base model's dtype."""
    sources: Sequence[TensorSource]
    """Each tensor comes from the first that has it."""
    companions: dict[str, Path]
    """Config and tokenizer files, by the names that they get."""
    card: str
    step: int | None = None
    remarks: list[str] = field(default_factory=list)
    written: dict[str, str] = field(default_factory=dict)
    """Further files, or those that differ from their companion, with their text."""

    @property
    def is_adapter(self) -> bool:
        return adapters.CONFIG in self.written


def export(model: Publishable, folder: Path, settings: Publish) -> None:
    """Raises `Damaged` if the result does not pass the gate, so `folder` should be a scratch folder."""
    if settings.adapter and not model.is_adapter:
        raise BadInput(f"{model.origin} holds no adapter to publish. Only a run with `model.lora` has one.")
    folder.mkdir(exist_ok=True)
    copy_files(model.companions, folder)
    for name, text in (model.written | {"README.md": model.card}).items():
        (folder / name).write_text(text, encoding="utf-8")
    if settings.dtype != "source" and not model.is_adapter:
        _declare_dtype(folder / "config.json", settings.dtype)
    # PEFT reads no shards.
    limit, single = (math.inf, adapters.WEIGHTS) if model.is_adapter else (settings.shard_megabytes * 1e6, SINGLE_FILE)
    _write_weights(model.sources, _dtypes(model, settings), folder, limit, single)
    require_loadable(folder, called=f"The model from {model.origin}")
    write_receipt(folder, model.step)


def exported_bytes(model: Publishable, settings: Publish) -> int:
    total = sum(file.stat().st_size for file in model.companions.values())
    for name, dtype in _dtypes(model, settings).items():
        tensor = next(source.described[name] for source in model.sources if name in source.described)
        total += tensor.numel() * dtype.itemsize
    return total


def _dtypes(model: Publishable, settings: Publish) -> dict[str, torch.dtype]:
    if settings.dtype == "source":
        return model.dtypes
    wanted = getattr(torch, settings.dtype)
    return {name: wanted if dtype.is_floating_point else dtype for name, dtype in model.dtypes.items()}


def _write_weights(
    sources: Sequence[TensorSource], dtypes: dict[str, torch.dtype], folder: Path, limit: float, single_file: str
) -> None:
    holder = {name: next(source for source in sources if name in source.described) for name in sorted(dtypes)}
    described = {name: source.described[name].to(dtypes[name]) for name, source in holder.items()}
    shards = list(_shards(described, limit))
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = single_file if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        tensors = {name: torch.empty_like(described[name], device="cpu") for name in names}
        for source in sources:
            source.read_into({name: tensor for name, tensor in tensors.items() if holder[name] is source})
        save_file(tensors, folder / file, metadata={"format": "pt"})
        del tensors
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


def _declare_dtype(config_file: Path, dtype: str) -> None:
    config = json.loads(config_file.read_bytes())
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    config_file.write_text(json.dumps(config | dict.fromkeys(keys, dtype), indent=2) + "\n")
