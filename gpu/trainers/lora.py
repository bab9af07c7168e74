"""A LoRA adapter in a transformers model, through PEFT."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from checkpoints.adapters import change_of_weight, factor_names, is_transposed, peft_config
from checkpoints.rounding import rounded_without_bias
from gpu.models.transformers_model import decoder_layers
from grpo.algorithm.seeding import adapter_seed
from grpo.config.recipe import Lora
from grpo.errors import BadInput, some_of

_ROUTING = re.compile(r"\.(router|gate|experts)(\.|$)")


def layers_to_adapt(model: PreTrainedModel, settings: Lora) -> dict[str, torch.nn.Module]:
    within = {module for layer in decoder_layers(model) for module in layer.modules()}
    linear = {n: m for n, m in model.named_modules() if m in within and isinstance(m, torch.nn.Linear | Conv1D)}
    linear = {name: module for name, module in linear.items() if not _ROUTING.search(name)}
    if not linear:
        raise BadInput(f"`model.lora`: {type(model).__name__} has no linear layers that an adapter could go on.")
    for target in settings.targets or ():
        if not any(name.endswith(f".{target}") for name in linear):
            known = some_of({name.rpartition(".")[2] for name in linear}, 20)
            raise BadInput(f"`model.lora.targets`: the model has no linear layer `{target}`. It has {known}.")
    endings = tuple(f".{target}" for target in settings.targets or ()) or ""
    return {name: module for name, module in linear.items() if name.endswith(endings)}


class Adapter:
    def __init__(self, model: PreTrainedModel, settings: Lora) -> None:
        """Adds itself to the model, and freezes the rest."""
        from peft import LoraConfig, inject_adapter_in_model

        from gpu.trainers.lora_layer import LoraLayer

        self._settings, chosen = settings, layers_to_adapt(model, settings)
        try:
            inject_adapter_in_model(LoraConfig(**peft_config(settings, chosen)), model)
        except ValueError as error:
            raise BadInput(f"`model.lora`: PEFT refuses it, so name other `targets`: {error}") from None
        model.eval()
        self._layers = {name: model.get_submodule(name) for name in chosen}
        self.renamed = {f"{n}.base_layer.{kind}": f"{n}.{kind}" for n in chosen for kind in ("weight", "bias")}
        """From the names that PEFT has given the parameters to those that they are stored under."""
        self.shapes: dict[str, torch.Size] = {}
        for name, layer in self._layers.items():
            layer.__class__ = LoraLayer
            for factor, stored in zip("AB", factor_names(name), strict=True):
                self.renamed[own := f"{name}.lora_{factor}.default.weight"] = stored
                self.shapes[stored] = model.get_parameter(own).shape

    def first_values(self, seed: int) -> dict[str, torch.Tensor]:
        """Initial values with PEFT's distribution, but the same for any number of workers and any compute dtype."""
        values, random = {}, torch.Generator().manual_seed(adapter_seed(seed))
        for a, b in map(factor_names, self._layers):
            bound = self.shapes[a][1] ** -0.5
            values[a] = torch.empty(self.shapes[a]).uniform_(-bound, bound, generator=random)
            values[b] = torch.zeros(self.shapes[b])
        return values

    def factors_of(self, parameter: str) -> tuple[str, ...]:
        layer = parameter.removesuffix(".weight")
        return factor_names(layer) if layer in self._layers else ()

    def merged(self, parameter: str, weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        base = self._layers[parameter.removesuffix(".weight")].get_submodule("base_layer")
        change = change_of_weight(a, b, self._settings, is_transposed(base))
        return rounded_without_bias(weight.float() + change, weight.dtype)

    @contextmanager
    def turned_off(self) -> Iterator[None]:
        try:
            self._switch(False)
            yield
        finally:
            self._switch(True)

    def _switch(self, is_on: bool) -> None:
        for layer in self._layers.values():
            layer.enable_adapters(is_on)
