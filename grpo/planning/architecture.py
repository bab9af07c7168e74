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
    """In a MoE model, the summed width of the experts that one token goes through."""
    vocabulary: int
    query_heads: int
    key_heads: int
    head_size: int
    stored_as_float32: bool
    unusual_attention: str | None
    """How the model departs from plain causal attention, if it does. Prompts then cannot be shared in packing."""
    layer_parameters: int
    """The mean number of parameters in a layer."""
    normalises_heads: bool = False
    experts_per_token: int = 0
    expert_parameters: int = 0
    frozen_parameters: int = 0
    """Parameters that the recipe freezes."""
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
