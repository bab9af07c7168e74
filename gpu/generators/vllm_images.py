"""Passes vLLM the same token ids and pixel values as the trainer, bypassing vLLM's own image preprocessing."""

import numpy as np
import torch
from transformers import BatchFeature
from vllm.inputs.engine import MultiModalInput, mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from grpo.data.images.processor import Pixels


def prompt_with_images(ids: list[int], pixels: Pixels) -> MultiModalInput:
    """Each unbroken run of image tokens is an item: an image of Qwen's, or a tile of SmolVLM's."""
    runs = np.split(pixels.slots, np.flatnonzero(np.diff(pixels.slots) > 1) + 1)
    if "image_grid_thw" in pixels.tensors:
        tensors, shape = dict(pixels.tensors), "image_grid_thw"
        sizes = tensors[shape].prod(-1)
    else:
        tensors, shape = {key: tensor[0] for key, tensor in pixels.tensors.items()}, "num_patches"
        sizes = tensors[shape] = torch.ones(len(runs), dtype=torch.long)
    fields = dict.fromkeys(tensors, MultiModalFieldConfig.flat_from_sizes("image", sizes))
    fields[shape] = MultiModalFieldConfig.batched("image", keep_on_cpu=True)
    return mm_input(
        ids,
        MultiModalKwargsItems.from_hf_inputs(BatchFeature(tensors), fields),
        # Cache keys, with which vLLM runs the vision tower only once for a group.
        {"image": [f"{pixels.digest}-{at}" for at in range(len(runs))]},
        {"image": [PlaceholderRange(int(run[0]), len(run)) for run in runs]},
    )
