"""Loads transformers models, and tells what kind each is."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_layers import GradientCheckpointingLayer

from checkpoints.model_config import auto_class, read_config
from checkpoints.tensor_files import SafetensorsFolder
from gpu.models.cpu_linear import use_cpu_kernels
from grpo.data.images.families import FAMILIES
from grpo.errors import BadInput
from grpo.planning.architecture import Architecture
from grpo.planning.plan import Plan


def load_model(folder: Path, plan: Plan) -> PreTrainedModel:
    """The model stays in eval mode even in training, which keeps dropout and router noise off."""
    model = auto_class(read_config(folder)).from_pretrained(
        folder, dtype=getattr(torch, plan.dtype), trust_remote_code=False, use_safetensors=True
    )
    model = _prepared(model.to(plan.device), plan)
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

    config = read_config(folder)
    with torch.nn.modules.module.register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        model = auto_class(config).from_config(config, dtype=getattr(torch, plan.dtype), trust_remote_code=False)
    _load_buffers(model, SafetensorsFolder(folder), model._get_dtype_plan(getattr(torch, plan.dtype)))
    return _prepared(model, plan)


def _prepared(model: PreTrainedModel, plan: Plan) -> PreTrainedModel:
    # cuDNN's attention builds a plan for each new shape, and decoding has one at every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model.config.output_router_logits = False
    if plan.device == "cpu":
        use_cpu_kernels(model, plan.hardware.has_bfloat16)
    return model.eval()


def _load_buffers(model: PreTrainedModel, files: SafetensorsFolder, kept_in_float32: Collection[str]) -> None:
    """Loads the buffers that are stored in the model's files, such as a router's bias."""
    saved = model.state_dict().keys()
    for name, buffer in [*model.named_buffers()]:
        if name not in saved:
            continue
        stored = [name] if name in files.described else [*revert_weight_conversion(model, {name: buffer})]
        if len(stored) != 1 or stored[0] not in files.described:
            raise BadInput(f"{type(model).__name__} cannot be sharded, as its files do not hold {name} as it is.")
        is_exact = any(re.search(pattern, name) for pattern in kept_in_float32)
        owner, _, own_name = name.rpartition(".")
        setattr(
            model.get_submodule(owner),
            own_name,
            files.read(stored[0]).to(torch.float32 if is_exact else buffer.dtype, copy=True),
        )


def sees_images(model: PreTrainedModel) -> bool:
    return model.config.model_type in FAMILIES


def decoder_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Without those of a vision tower."""
    return layers_in(model.get_decoder() if hasattr(model.config, "vision_config") else model)


def layers_in(part: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in part.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextmanager
def attention(model: PreTrainedModel, implementation: str) -> Iterator[None]:
    """Swaps the attention temporarily, as trainer and generator may share a model. Check `unusual_attention` first."""
    config = model.get_decoder().config if sees_images(model) else model.config  # A vision tower keeps its own.
    usual, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = usual


def describe(model: PreTrainedModel, stored_as_float32: bool) -> Architecture:
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    head_size = getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else 0)
    mlp_width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if experts := getattr(config, "num_experts_per_tok", None) or 0:
        expert_width = getattr(config, "moe_intermediate_size", None) or mlp_width
        mlp_width = expert_width * (experts + (getattr(config, "n_shared_experts", None) or 0))
        mlp_width += getattr(config, "shared_expert_intermediate_size", None) or 0
    in_layers = sum(parameter.numel() for layer in decoder_layers(model) for parameter in layer.parameters())
    in_experts = sum(p.numel() for name, p in model.named_parameters() if re.search(r"\bexperts\b", name))
    return Architecture(
        name=type(model).__name__,
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        context=getattr(config, "max_position_embeddings", None),
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=mlp_width,
        vocabulary=config.vocab_size,
        query_heads=heads,
        key_heads=getattr(config, "num_key_value_heads", None) or heads or 1,
        head_size=head_size,
        stored_as_float32=stored_as_float32,
        unusual_attention=unusual_attention(model),
        layer_parameters=in_layers // config.num_hidden_layers,
        normalises_heads=any(name.endswith(".q_norm") for name, _ in model.named_modules()),
        experts_per_token=experts,
        expert_parameters=in_experts,
        sees_images=sees_images(model),
    )


def unusual_attention(model: PreTrainedModel) -> str | None:
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if model._is_stateful:
        return "it has recurrent layers"
    if others := kinds - {"full_attention"}:
        return f"it has {', '.join(sorted(others))} layers"
    if not kinds and getattr(config, "sliding_window", None):
        return "it has a sliding window"
    if getattr(config, "attn_logit_softcapping", None) or getattr(config, "reorder_and_upcast_attn", False):
        return "it changes its attention scores"
    if not (model.is_backend_compatible() and model._supports_sdpa and _passes_our_layout_on(model)):
        return "its attention cannot be replaced"
    return None


class _FirstAttention(Exception):
    """Stops a trial pass at the first attention call. Holds True if that got our keyword argument and no mask."""


def _stop_at_attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> NoReturn:
    raise _FirstAttention(attention_mask is None and "layout" in options)


AttentionInterface.register("grpoflow_stop", _stop_at_attention)


def _passes_our_layout_on(model: PreTrainedModel) -> bool:
    ids = torch.zeros((1, 2), dtype=torch.long, device=model.device)
    try:
        with torch.no_grad(), attention(model, "grpoflow_stop"):
            model.base_model(input_ids=ids, use_cache=False, layout=None)
    except _FirstAttention as found:
        return bool(found.args[0])
    except RuntimeError:  # It needs values, which a model on the meta device lacks.
        return True
    return False
