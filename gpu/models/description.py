"""Works out from a transformers model what planning needs to know about it."""

import re
from typing import Any

from transformers import PreTrainedModel

from checkpoints.model_config import is_wrapped
from gpu.models.routers import expert_layers, experts_per_token
from gpu.models.token_mixing import survey_mixing
from gpu.models.transformers_model import decoder_layers, sees_images
from grpo.planning.architecture import Architecture


def describe(model: PreTrainedModel, stored_as_float32: bool) -> Architecture:
    whole = model.config.get_text_config()
    # Where layers differ, as in Gemma 4, the one with the largest keys stands for all.
    layers = whole.per_layer_config if whole.is_heterogeneous else [whole]
    config = max(layers, key=lambda layer: _key_heads(layer) * _head_size(layer))
    mlp_width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if experts := experts_per_token(config):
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
        query_heads=getattr(config, "num_attention_heads", 0),
        key_heads=_key_heads(config),
        head_size=_head_size(config),
        stored_as_float32=stored_as_float32,
        mixing=survey_mixing(model.config),
        layer_parameters=in_layers // config.num_hidden_layers,
        normalises_heads=any(name.endswith(".q_norm") for name, _ in model.named_modules()),
        experts_per_token=experts,
        expert_parameters=in_experts,
        expert_layers=tuple(expert_layers(model)),
        is_wrapped=is_wrapped(model.config),
        sees_images=sees_images(model),
    )


def _key_heads(config: Any) -> int:
    return int(getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", None) or 1)


def _head_size(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", 0)
    return int(getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else 0))
