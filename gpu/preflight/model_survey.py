"""What the model in a recipe is, and whether its files agree with each other."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from checkpoints.base_model import SourceModel
from checkpoints.config_changes import config_changes
from checkpoints.model_files import ADAPTER_CONFIG, adapted_companions, change_config, copy_files, has_weights
from checkpoints.pinned_model import needs_view, write_view
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames, empty_model
from gpu.models.transformers_model import describe
from gpu.trainers.lora import Adapter
from grpo.config.recipe import Model, Recipe
from grpo.errors import BadInput, Damaged
from grpo.planning.architecture import Architecture

_CHANGES_IN_WORDS = {
    "tie_word_embeddings": "ties the output layer to the embedding, but its files hold another. That one is trained",
    "vocab_size": "has another `vocab_size` than its embedding. The embedding's {:,} rows are used",
}


@dataclass(frozen=True)
class SurveyedModel:
    folder: Path
    """As the workers will see it. For an adapter, which is merged only when the run starts, it has no weights."""
    architecture: Architecture
    config_changes: dict[str, Any]
    """For an adapter, to the model that it goes on."""
    warnings: list[str]


def survey_model(model: SourceModel, recipe: Recipe, scratch: Path) -> SurveyedModel:
    whole = model.adapts if model.adapts and model.is_unmerged else model
    _built(folder := whole.folder)
    try:
        changes = config_changes(folder)
        if needs_view(whole, changes):
            write_view(whole.folder, folder := scratch / "whole", changes)
        architecture = read_architecture(folder, recipe.model)
    except Damaged as damage:
        raise BadInput(f"`model.name`: {whole.name} would not load: {damage}.") from None
    warnings = [f"The config of {whole.name} {_CHANGES_IN_WORDS[key].format(new)}." for key, new in changes.items()]
    if model.is_unmerged:
        _describe_merged(model.folder, folder, folder := scratch / "merged", recipe)
        architecture = replace(read_architecture(folder, recipe.model), stored_as_float32=True)
    elif (model.folder / ADAPTER_CONFIG).exists():
        warnings.append(
            f"{model.name} holds whole weights and an adapter. The weights are taken to be merged, and the adapter "
            "is not applied. To apply it instead, set `model.base` to the model without it."
        )
    return SurveyedModel(folder, architecture, changes, warnings)


def read_architecture(folder: Path, settings: Model | None = None) -> Architecture:
    """Raises `Damaged` unless the weights, if there are any, fit the config."""
    model = _built(folder)
    architecture = describe(model, has_weights(folder) and _is_stored_as_float32(model, folder))
    if settings and settings.freeze_vision and not architecture.sees_images:
        raise BadInput(f"`model.freeze_vision` is for a model that takes images here, and {architecture.name} is none.")
    if settings and settings.lora:
        added = sum(shape.numel() for shape in Adapter(model, settings.lora).shapes.values())
        return replace(architecture, frozen_parameters=architecture.parameters, adapter_parameters=added)
    tower = model.get_encoder("image").parameters() if settings and settings.freeze_vision else ()
    return replace(architecture, frozen_parameters=sum(parameter.numel() for parameter in tower))


def _describe_merged(adapter_folder: Path, base: Path, target: Path, recipe: Recipe) -> None:
    from checkpoints.given_adapter import GivenAdapter

    adapter = GivenAdapter(adapter_folder, base)
    if recipe.publish.adapter:
        adapter.factors()
    copy_files(adapted_companions(base, adapter_folder), target)
    change_config(target, adapter.config_changes)


def _built(folder: Path) -> PreTrainedModel:
    try:
        return empty_model(folder)
    except Exception as error:  # transformers has no one class for a config that it cannot use.
        cause = str(error).partition("\n")[0]
        raise BadInput(f"`model.name`: transformers cannot build it as a causal language model: {cause}") from None


def _is_stored_as_float32(model: PreTrainedModel, folder: Path) -> bool:
    stored = SafetensorsFolder(folder).described
    TensorNames(model, stored)
    return max(stored.values(), key=torch.numel).dtype == torch.float32
