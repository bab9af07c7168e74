"""The vision-language models that can be trained with images."""

import json
from pathlib import Path

# By `model_type`. SmolVLM is an Idefics3.
FAMILIES = {"idefics3": "SmolVLM", "qwen2_vl": "Qwen2-VL", "qwen2_5_vl": "Qwen2.5-VL", "qwen3_vl": "Qwen3-VL"}
TAKING_IMAGES = f"Images are for these families of models: {', '.join(FAMILIES.values())}."


def family_of(folder: Path) -> str | None:
    """None for a model that gets only text."""
    return FAMILIES.get(json.loads((folder / "config.json").read_bytes())["model_type"])
