"""Between a model's parameters in memory and the tensors in its files, which transformers renames and fuses."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from transformers import PreTrainedModel

from checkpoints.model_config import auto_class, is_wrapped, read_config
from checkpoints.tensor_files import SafetensorsFolder, TensorSource
from checkpoints.weight_conversion import Conversions
from grpo.errors import Damaged, some_of

Tensors = Mapping[str, torch.Tensor]


def empty_model(folder: Path) -> PreTrainedModel:
    """The architecture in `folder`, without weights."""
    config = read_config(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=torch.float32, trust_remote_code=False)


def tower_parameters(model: PreTrainedModel) -> set[torch.Tensor]:
    """Those that a pass over text alone does not use, such as a vision tower's and its projection's."""
    if not is_wrapped(model.config):
        return set()
    return set(model.parameters()) - {*model.get_decoder().parameters(), model.get_output_embeddings().weight}


def tensors_in_use(folder: Path, *, text_alone: bool) -> dict[str, torch.Tensor]:
    """The stored tensors that a run computes with, on the meta device. A refit moves these."""
    model = empty_model(folder)
    idle = tower_parameters(model) if text_alone else set()
    used = {name: parameter for name, parameter in model.named_parameters() if parameter not in idle}
    return dict(TensorNames(model, SafetensorsFolder(folder).described).to_stored(used))


def layer_of(name: str) -> str | None:
    """`model.layers.3` for a tensor in that layer."""
    found = re.match(r"(.*?\.\d+)\.", name)
    return found[1] if found else None


class TensorNames:
    def __init__(self, model: PreTrainedModel, stored: Tensors) -> None:
        """Raises `Damaged` unless the `stored` tensors make up every parameter of `model`."""
        conversions = Conversions(model, stored)
        self._reverted, unchanged = conversions.reverted, conversions.unchanged
        # By parameter. A tied one may stand in the files under several names, all of which must follow training.
        self._plain: dict[str, list[str]] = {}
        # By layer, as a conversion may need several of its parameters at once.
        self._converted: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        aliases = defaultdict(list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases[parameter].append(name)
        for parameter, names in aliases.items():
            if found := [unchanged[name] for name in names if name in unchanged]:
                self._plain[names[0]] = found
            else:
                layer = layer_of(names[0]) or names[0]
                self._converted[layer][names[0]] = torch.empty_like(parameter, device="meta")
        shapes = {name: torch.empty_like(parameter, device="meta") for name, parameter in model.named_parameters()}
        self.trained = dict(self.to_stored(shapes))
        """The stored tensors that belong to a parameter, on the meta device."""
        if missing := self.trained.keys() - stored.keys():
            raise Damaged(f"it is missing tensors that {type(model).__name__} needs: {some_of(missing)}")
        for name, tensor in self.trained.items():
            if tensor.shape != stored[name].shape:
                raise Damaged(f"{name} has the shape {list(stored[name].shape)} instead of {list(tensor.shape)}")

    def add(self, names: Iterable[str]) -> None:
        """Parameters that the base model lacks, and that are stored under the names that they have."""
        self._plain |= {name: [name] for name in names}

    @property
    def units(self) -> list[list[str]]:
        """The parameters, in the smallest sets that can be converted by themselves."""
        return [*([name] for name in self._plain), *map(list, self._converted.values())]

    def to_stored(self, parameters: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
        """Works for anything shaped like the parameters, such as AdamW's moments, and for any of the `units`."""
        for name, tensor in parameters.items():
            for stored_name in self._plain.get(name, ()):
                yield stored_name, tensor.detach()
        for layer in self._layers_in(parameters):
            yield from self._reverted({name: parameters[name].detach() for name in layer}).items()

    @torch.no_grad()
    def load(self, source: TensorSource, parameters: Tensors, prefix: str = "") -> None:
        source.read_into({prefix + self._plain[n][0]: t.detach() for n, t in parameters.items() if n in self._plain})
        for layer in self._layers_in(parameters):
            # Conversions only move values about. Sending positions through one shows where each value belongs.
            sizes = [tensor.numel() for tensor in layer.values()]
            positions = torch.arange(sum(sizes)).split(sizes)
            places = self._reverted(
                {name: at.view(layer[name].shape) for name, at in zip(layer, positions, strict=True)}
            )
            pieces = {prefix + name: torch.empty(at.shape) for name, at in places.items()}
            source.read_into(pieces)
            values = torch.empty(sum(sizes))
            for name, at in places.items():
                values[at] = pieces.pop(prefix + name)
            for name, flat in zip(layer, values.split(sizes), strict=True):
                parameters[name].copy_(flat.view(layer[name].shape))

    def _layers_in(self, parameters: Tensors) -> list[dict[str, torch.Tensor]]:
        return [layer for layer in self._converted.values() if next(iter(layer)) in parameters]
