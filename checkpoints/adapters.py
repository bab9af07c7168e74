"""A LoRA adapter's tensors: their names, PEFT's files, and their sum with the base model."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from checkpoints.tensor_files import SafetensorsFolder, TensorSource
from checkpoints.tensor_names import TensorNames
from grpo.recipe import Lora

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def factor_names(layer: str) -> tuple[str, str]:
    """Of A and B, as PEFT stores them."""
    return f"{_PREFIX}{layer}.lora_A.weight", f"{_PREFIX}{layer}.lora_B.weight"


def adapted_layers(names: Iterable[str]) -> list[str]:
    return sorted({name.removeprefix(_PREFIX).rpartition(".lora_")[0] for name in names})


def is_transposed(layer: torch.nn.Module) -> bool:
    """GPT-2 keeps its matrices the other way round."""
    return isinstance(layer, Conv1D)


def change_of_weight(a: torch.Tensor, b: torch.Tensor, settings: Lora, transposed: bool) -> torch.Tensor:
    change = (b.float() @ a.float()).mul_(settings.alpha / settings.rank)
    return change.T if transposed else change


def peft_config(settings: Lora, layers: Mapping[str, torch.nn.Module]) -> dict[str, Any]:
    return {
        "peft_type": "LORA",
        "r": settings.rank,
        "lora_alpha": settings.alpha,
        "lora_dropout": 0.0,
        "target_modules": sorted(layers),
        "fan_in_fan_out": any(map(is_transposed, layers.values())),
    }


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and not (folder / "config.json").exists()


def read_config(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / CONFIG).read_bytes()))


class Merged:
    """The base model's tensors that an adapter changes. The sum is taken in fp32."""

    def __init__(self, model: PreTrainedModel, base: SafetensorsFolder, adapter: TensorSource, settings: Lora) -> None:
        self._model, self._base, self._settings = model, base, settings
        self._factors = {name: torch.empty(like.shape) for name, like in adapter.described.items()}
        adapter.read_into(self._factors)
        self._names, self._parameters = TensorNames(model, base.described), dict(model.named_parameters())
        self._layers = {f"{layer}.weight": layer for layer in adapted_layers(self._factors)}
        self._unit_of = {
            stored: unit
            for unit in self._names.units
            if self._layers.keys() & set(unit)
            for stored, _ in self._names.to_stored({name: self._parameters[name] for name in unit})
        }
        self.described = {name: base.described[name].float() for name in self._unit_of}

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        for name, target in targets.items():
            changes = dict(self._names.to_stored({own: self._change(own) for own in self._unit_of[name]}))
            target.copy_(self._base.read(name).float() + changes[name])

    def _change(self, parameter: str) -> torch.Tensor:
        if (layer := self._layers.get(parameter)) is None:
            return torch.zeros(self._parameters[parameter].shape)
        a, b = (self._factors[name] for name in factor_names(layer))
        return change_of_weight(a, b, self._settings, is_transposed(self._model.get_submodule(layer)))
