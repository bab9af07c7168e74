"""What the model in a recipe is, and whether its files agree with each other."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from checkpoints.base_model import SourceModel
from checkpoints.config_changes import config_changes
from checkpoints.dequantizing import DequantizedFolder
from checkpoints.model_files import ADAPTER_CONFIG, adapted_companions, change_config, copy_files, has_weights
from checkpoints.pinned_model import describe_dequantized, needs_view, write_view
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import TensorNames, Tensors, empty_model
from gpu.models.description import describe
from gpu.models.routers import require_replayable
from gpu.models.transformers_model import frozen_parameters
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
    """As the workers will see it. It lacks weights that are merged or dequantized only when the run starts."""
    architecture: Architecture
    config_changes: dict[str, Any]
    """For an adapter, to the model that it goes on."""
    warnings: list[str]


def survey_model(model: SourceModel, recipe: Recipe, scratch: Path, *, has_images: bool) -> SurveyedModel:
    whole = model.adapts if model.adapts and model.is_unmerged else model
    built, files = _built(folder := whole.folder), None
    try:
        if has_weights(folder):
            files = DequantizedFolder(folder) if whole.awaits_conversion else SafetensorsFolder(folder)
        changes = config_changes(built, files) if files else {}
        if whole.awaits_conversion:
            describe_dequantized(whole.folder, folder := scratch / "whole", changes)
        elif needs_view(whole, changes):
            write_view(whole.folder, folder := scratch / "whole", changes)
        stored = files.described if files else {}
        architecture = _architecture(folder, stored, recipe.model, has_images)
    except Damaged as damage:
        raise BadInput(f"`model.name`: {whole.name} would not load: {damage}.") from None
    warnings = [f"The config of {whole.name} {_CHANGES_IN_WORDS[key].format(new)}." for key, new in changes.items()]
    if model.is_unmerged:
        _describe_merged(model.folder, folder, folder := scratch / "merged", recipe)
        architecture = replace(_architecture(folder, {}, recipe.model, has_images), stored_as_float32=True)
    elif (model.folder / ADAPTER_CONFIG).exists():
        warnings.append(
            f"{model.name} holds whole weights and an adapter. The weights are taken to be merged, and the adapter "
            "is not applied. To apply it instead, set `model.base` to the model without it."
        )
    if whole.checkpoint_dtype and whole.awaits_conversion:
        architecture = replace(architecture, stored_as_float32=whole.checkpoint_dtype == "float32")
    if whole.quantization:
        architecture = replace(architecture, stored_as_float32=whole.quantization == "FP8")
        warnings.append(
            f"{whole.name} is published in {whole.quantization}. Its weights are dequantized into fp32 master "
            "weights, and the trained model is published unquantized."
        )
    if recipe.rollout.router_replay:
        require_replayable(_built(folder))
    return SurveyedModel(folder, architecture, changes, warnings)


def read_architecture(folder: Path, settings: Model | None = None) -> Architecture:
    """Raises `Damaged` unless the weights, if there are any, fit the config."""
    stored = SafetensorsFolder(folder).described if has_weights(folder) else {}
    return _architecture(folder, stored, settings, has_images=True)


def _architecture(folder: Path, stored: Tensors, settings: Model | None, has_images: bool) -> Architecture:
    model = _built(folder)
    if model.get_output_embeddings() is None:
        raise BadInput(f"`model.name`: {type(model).__name__} has no output layer for tokens.")
    if stored:
        TensorNames(model, stored)
    try:
        architecture = describe(model, bool(stored) and max(stored.values(), key=torch.numel).dtype == torch.float32)
    except (AttributeError, TypeError) as error:
        raise BadInput(f"`model.name`: {type(model).__name__} is not built like a language model: {error}") from None
    architecture = replace(architecture, trains_on_text_alone=not (has_images and architecture.sees_images))
    if settings and settings.freeze_vision and not architecture.is_wrapped:
        raise BadInput(f"`model.freeze_vision` is for a model with a vision tower, and {architecture.name} has none.")
    if settings and settings.lora:
        added = sum(shape.numel() for shape in Adapter(model, settings.lora).shapes.values())
        return replace(architecture, frozen_parameters=architecture.parameters, adapter_parameters=added)
    frozen = frozen_parameters(model, architecture, freeze_vision=bool(settings and settings.freeze_vision))
    return replace(architecture, frozen_parameters=sum(parameter.numel() for parameter in frozen))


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
