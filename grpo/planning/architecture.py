"""What planning needs to know about a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    name: str
    parameters: int
    context: int | None
    layers: int
    width: int
    mlp_width: int
    """Of all the experts that one token goes through."""
    vocabulary: int
    query_heads: int
    key_heads: int
    head_size: int
    stored_as_float32: bool
    unusual_attention: str | None
    """What in the model is not plain causal attention, if anything. Its completions then cannot share their prompt."""
    layer_parameters: int
    """On average."""
    normalises_heads: bool = False
    experts_per_token: int = 0
    expert_parameters: int = 0
    frozen_parameters: int = 0
    """By the recipe."""
    adapter_parameters: int = 0
    """These come on top of `parameters`."""
    sees_images: bool = False

    @property
    def has_experts(self) -> bool:
        return self.expert_parameters > 0

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.key_heads * self.head_size

    @property
    def trained_parameters(self) -> int:
        return self.parameters - self.frozen_parameters + self.adapter_parameters
