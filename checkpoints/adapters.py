"""A LoRA adapter's tensors: their names, PEFT's files, and their sum with the base model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from checkpoints.tensor_files import SafetensorsFolder, TensorsInMemory, TensorSource
from checkpoints.tensor_names import TensorNames
from grpo.config.recipe import Lora

PREFIX = "base_model.model."


def factor_names(layer: str) -> tuple[str, str]:
    """Of A and B, as PEFT stores them."""
    return f"{PREFIX}{layer}.lora_A.weight", f"{PREFIX}{layer}.lora_B.weight"


def adapted_layers(names: Iterable[str]) -> list[str]:
    return sorted({name.removeprefix(PREFIX).rpartition(".lora_")[0] for name in names})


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


def joined(
    given: Mapping[str, tuple[torch.Tensor, torch.Tensor]], trained: TensorSource, settings: Lora
) -> tuple[TensorsInMemory, Lora]:
    """One adapter that adds what both add. Their factors stand side by side, with zeros up to a common rank."""
    factors = {name: torch.empty(like.shape) for name, like in trained.described.items()}
    trained.read_into(factors)
    own = {layer: [factors[name] for name in factor_names(layer)] for layer in adapted_layers(factors)}
    parts = given, {layer: (a, b * (settings.alpha / settings.rank)) for layer, (a, b) in own.items()}
    rank = settings.rank + max(len(a) for a, _ in given.values())
    tensors: dict[str, torch.Tensor] = {}
    for layer in given.keys() | own.keys():
        firsts, seconds = zip(*(part[layer] for part in parts if layer in part), strict=True)
        a, b, (a_name, b_name) = torch.cat(firsts), torch.cat(seconds, 1), factor_names(layer)
        tensors |= {a_name: pad(a, (0, 0, 0, rank - len(a))), b_name: pad(b, (0, rank - len(a)))}
    return TensorsInMemory(tensors), settings.model_copy(update={"rank": rank, "alpha": float(rank)})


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
