"""Inserts image features into a forward pass, wherever the prompts are in the packed or padded rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from gpu.models.transformers_model import sees_images
from grpo.data.images.processor import Pixels
from grpo.errors import UnsoundStep


@dataclass(frozen=True)
class Shown:
    """A prompt with images. `start` and `end` index the pass's tokens, flattened over its rows."""

    start: int
    end: int
    """The end of the prompt's completions."""
    prompt_ids: np.ndarray
    pixels: Pixels


@contextmanager
def seeing(model: PreTrainedModel, shown: Sequence[Shown]) -> Iterator[None]:
    """Inserts images by position. transformers matches the image token, which can be sampled, and knows no packing."""
    if not sees_images(model):
        yield
        return

    def show(decoder: torch.nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, options | (_with_images(model, shown, options) if shown else _blind(model, options))

    with model.get_decoder().register_forward_pre_hook(show, with_kwargs=True):
        yield


def position_shift(model: PreTrainedModel, prompt_ids: np.ndarray, pixels: Pixels | None) -> int:
    """What the images add to the position of every later token. Qwen's take fewer positions than tokens."""
    if pixels is None or not _has_grid_positions(model):
        return 0
    return int(_grid_positions(model, prompt_ids, pixels).max()) + 1 - len(prompt_ids)


def image_features(
    tower: Any, shown: Sequence[Shown], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor, list[Any]]:
    """A vector for each image token, those tokens' places in the pass, and all that the tower gave for each prompt."""
    # A prompt at a time, so that the tower's activations are bounded where no gradient is kept.
    outputs = [
        tower.get_image_features(
            **{key: tensor.to(device) for key, tensor in one.pixels.tensors.items()}, return_dict=True
        )
        for one in shown
    ]
    features = torch.cat([part for output in outputs for part in output.pooler_output])
    slots = torch.from_numpy(np.concatenate([one.start + one.pixels.slots for one in shown])).to(device)
    if len(features) != len(slots):
        raise UnsoundStep(
            f"The vision tower gives {len(features)} vectors for {len(slots)} image tokens. "
            "The model's processor, with `data.processor_args`, does not fit it."
        )
    return features, slots, outputs


def _with_images(model: PreTrainedModel, shown: Sequence[Shown], options: dict[str, Any]) -> dict[str, Any]:
    embedded = options["inputs_embeds"]
    rows, device = embedded.shape[:2], embedded.device
    features, slots, outputs = image_features(model.base_model, shown, device)
    changed = {"inputs_embeds": embedded.flatten(0, 1).index_copy(0, slots, features.to(embedded)).view_as(embedded)}
    if not _has_grid_positions(model):
        return changed
    given = options.get("position_ids")
    plain = torch.arange(rows[1], device=device) if given is None else given
    positions = plain.expand(3, *rows).reshape(3, -1).clone()
    for one in shown:
        grid, after = _grid_positions(model, one.prompt_ids, one.pixels), one.start + len(one.prompt_ids)
        positions[:, one.start : after] = grid.to(device)
        positions[:, after : one.end] += int(grid.max()) + 1 - len(one.prompt_ids)
    deeper: dict[str, Any] = {}
    if getattr(outputs[0], "deepstack_features", None):  # Qwen3-VL adds these to the output of its first layers.
        is_image = torch.zeros(rows.numel(), dtype=torch.bool, device=device).index_fill(0, slots, True)
        by_layer = zip(*(output.deepstack_features for output in outputs), strict=True)
        deeper = {"visual_pos_masks": is_image.view(rows), "deepstack_visual_embeds": [*map(torch.cat, by_layer)]}
    return changed | deeper | {"position_ids": positions.view(3, *rows)}


def _blind(model: PreTrainedModel, options: dict[str, Any]) -> dict[str, Any]:
    """Gives the vision tower zero gradients in a pass without images, as all ranks must reduce the same ones."""
    if not torch.is_grad_enabled():
        return {}
    decoder = set(model.get_decoder().parameters())
    tower = [p for p in model.base_model.parameters() if p.requires_grad and p not in decoder]
    return {"inputs_embeds": options["inputs_embeds"] + 0 * sum(parameter.flatten()[0] for parameter in tower)}


def _has_grid_positions(model: PreTrainedModel) -> bool:
    return hasattr(model.base_model, "get_rope_index")


def _grid_positions(model: PreTrainedModel, prompt_ids: np.ndarray, pixels: Pixels) -> torch.Tensor:
    """Time, height and width of each token."""
    ids = torch.from_numpy(prompt_ids).long()[None]
    kinds = torch.zeros_like(ids).index_fill(1, torch.from_numpy(pixels.slots), 1)
    positions: torch.Tensor
    positions, _ = model.base_model.get_rope_index(ids, kinds, image_grid_thw=pixels.tensors["image_grid_thw"])
    return positions[:, 0]
