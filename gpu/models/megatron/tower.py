"""A vision tower in front of Megatron's layers. It is transformers' own, whole on each rank of the first stage."""

from collections.abc import Sequence

import torch
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from transformers import PreTrainedModel

from gpu.models.vision import Shown, image_features


def tower_of(model: PreTrainedModel, config: TransformerConfig, *, freeze_vision: bool) -> torch.nn.Module:
    """Takes the language model out of `model`. The tower's parameters have no values yet."""
    model.get_encoder("image").requires_grad_(not freeze_vision)
    tower: torch.nn.Module = model.base_model
    delattr(tower, next(name for name, child in tower.named_children() if child is model.get_decoder()))
    tower.to(config.params_dtype).to_empty(device="cpu")
    for parameter in tower.parameters():
        # With this, Megatron sums its gradient over the ranks that split the tokens.
        parameter.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
    return tower


def with_images(
    embedded: torch.Tensor, tower: torch.nn.Module, shown: Sequence[Shown], places: torch.Tensor
) -> torch.Tensor:
    """`embedded` is tokens x rows x width. `places` has, as rows x tokens, where its tokens stand in the whole pass."""
    features, slots, _ = image_features(tower.eval(), shown, embedded.device)
    own = places.T
    if len(own) > len(embedded):  # With sequence parallelism, the embedding has already split the tokens.
        own = own.split(len(embedded))[parallel_state.get_tensor_model_parallel_rank()]
    nearest = torch.searchsorted(slots, own.contiguous()).clamp(max=len(slots) - 1)
    return torch.where((slots[nearest] == own)[..., None], features.to(embedded)[nearest], embedded)
