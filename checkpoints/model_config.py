"""Reads a model's configuration, and picks the transformers class that builds it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES


def read_config(folder: Path) -> Any:
    """Never runs code from the folder, which transformers would otherwise offer to do."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # vLLM registers classes of its own for some families, from which transformers cannot build a model.
    if type(config).__module__.startswith("vllm.") and config.model_type in CONFIG_MAPPING_NAMES:
        return getattr(transformers, CONFIG_MAPPING_NAMES[config.model_type]).from_pretrained(folder)
    return config


def is_wrapped(config: Any) -> bool:
    """Whether the language model stands inside a larger one, beside towers for images or sound."""
    return auto_class(config) is AutoModelForImageTextToText and config.get_text_config() is not config


def auto_class(config: Any) -> Any:
    takes_images = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    return AutoModelForImageTextToText if takes_images else AutoModelForCausalLM


def building_options(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    # transformers' default attention leaves a cap on the scores out, without a word.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    return {"dtype": dtype, "trust_remote_code": False} | ({"attn_implementation": "eager"} if is_capped else {})


def pretrained_model(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    config = read_config(folder)
    options = building_options(config, dtype)
    model: PreTrainedModel = auto_class(config).from_pretrained(folder, config=config, use_safetensors=True, **options)
    return model
