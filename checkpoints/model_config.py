"""Reads a model's configuration, and picks the transformers class that builds it."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from grpo.data.images.families import FAMILIES


def read_config(folder: Path) -> Any:
    """Never runs code from the folder, which transformers would otherwise offer to do."""
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if config.model_type in FAMILIES else AutoModelForCausalLM
