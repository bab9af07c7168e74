"""Loads transformers models, and finds their parts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from checkpoints.model_config import auto_class, building_options, is_wrapped, pretrained_model, read_config
from checkpoints.tensor_files import SafetensorsFolder
from checkpoints.tensor_names import tower_parameters
from checkpoints.weight_conversion import Conversions, kept_in_float32
from gpu.models.cpu_linear import use_cpu_kernels
from grpo.data.images.families import FAMILIES
from grpo.errors import BadInput
from grpo.planning.architecture import Architecture
from grpo.planning.plan import Plan


def load_model(folder: Path, plan: Plan) -> PreTrainedModel:
    """The model stays in eval mode even in training, which keeps dropout and router noise off."""
    model = _prepared(pretrained_model(folder, getattr(torch, plan.dtype)).to(plan.device), plan)
    for parameter in model.parameters():
        # transformers may leave a tensor mapped from its file, at an address that changes how kernels round.
        parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
    return model


def hollow_model(folder: Path, plan: Plan) -> PreTrainedModel:
    """The model with its buffers loaded and its parameters on the meta device."""

    def on_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> torch.nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    config, dtype = read_config(folder), getattr(torch, plan.dtype)
    with torch.nn.modules.module.register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        model = auto_class(config).from_config(config, **building_options(config, dtype))
    _load_buffers(model, SafetensorsFolder(folder), dtype)
    return _prepared(model, plan)


def _prepared(model: PreTrainedModel, plan: Plan) -> PreTrainedModel:
    # cuDNN's attention builds a plan for each new shape, and decoding has one at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model.config.output_router_logits = model.config.get_text_config().output_router_logits = False
    if plan.device == "cpu":
        use_cpu_kernels(model, plan.hardware.has_bfloat16)
    return model.eval()


def _load_buffers(model: PreTrainedModel, files: SafetensorsFolder, dtype: torch.dtype) -> None:
    """Loads the buffers that are stored in the model's files, such as a router's bias."""
    saved, stored = model.state_dict().keys(), Conversions(model, files.described).unchanged
    for name, buffer in [*model.named_buffers()]:
        if name not in saved:
            continue
        if name not in stored:
            raise BadInput(f"{type(model).__name__} cannot be sharded, as its files do not hold {name} as it is.")
        is_exact = any(re.search(pattern, name) for pattern in kept_in_float32(model, dtype))
        owner, _, own_name = name.rpartition(".")
        values = files.read(stored[name]).to(torch.float32 if is_exact else buffer.dtype, copy=True)
        setattr(model.get_submodule(owner), own_name, values)


def sees_images(model: PreTrainedModel) -> bool:
    return model.config.model_type in FAMILIES


def without_head(model: PreTrainedModel) -> PreTrainedModel:
    """The part that gives the last hidden states. In Llama 4, `base_model` still has the output layer."""
    head, parts = model.get_output_embeddings(), (part for part in model.modules() if isinstance(part, PreTrainedModel))
    embedding = model.get_input_embeddings()
    for part in (model.base_model, *parts):
        if embedding in part.modules() and head not in part.modules():
            return part
    raise BadInput(f"{type(model).__name__} has no part that ends before its output layer.")


def decoder_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Without those of a vision tower."""
    return layers_in(model.get_decoder() if is_wrapped(model.config) else model)


def layers_in(part: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in part.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def attention(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    """Swaps the attention temporarily, as trainer and generator may share a model."""
    config = model.get_decoder().config if is_wrapped(model.config) else model.config  # A vision tower keeps its own.
    usual, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = usual


def frozen_parameters(model: PreTrainedModel, architecture: Architecture, *, freeze_vision: bool) -> set[torch.Tensor]:
    if architecture.trains_on_text_alone:
        return tower_parameters(model)
    return set(model.get_encoder("image").parameters()) if freeze_vision else set()
