"""What planning needs to know about a model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenMixing:
    """How a model's layers let a token read earlier ones."""

    why_no_trees: str | None = None
    """What keeps a group's completions from sharing their prompt in the trainer, if anything does."""
    windows: frozenset[int | None] = frozenset([None])
    """How many tokens back its attention layers see, with None for all."""
    changes_scores: bool = False
    """With a soft cap, or with attention sinks."""
    is_recurrent: bool = False

    @property
    def is_plain_attention(self) -> bool:
        return self == TokenMixing()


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
    mixing: TokenMixing
    layer_parameters: int
    """The mean number of parameters in a layer."""
    normalises_heads: bool = False
    experts_per_token: int = 0
    expert_parameters: int = 0
    expert_layers: tuple[int, ...] = ()
    frozen_parameters: int = 0
    """Parameters that the recipe freezes."""
    adapter_parameters: int = 0
    """These come on top of `parameters`."""
    is_wrapped: bool = False
    """The language model stands inside a larger one, beside towers for images or sound."""
    sees_images: bool = False
    """It is of a family that can be trained with images."""
    trains_on_text_alone: bool = True

    @property
    def has_experts(self) -> bool:
        return self.expert_parameters > 0

    @property
    def cache_values_per_token(self) -> int:
        return 2 * self.layers * self.key_heads * self.head_size

    @property
    def trained_parameters(self) -> int:
        return self.parameters - self.frozen_parameters + self.adapter_parameters
