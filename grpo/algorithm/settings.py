"""The `algorithm` section of a recipe. Each named algorithm is a preset over the settings of the one loss."""

from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpo.config.settings import Count, NonNegative, Positive, Settings, Text, refuse_clashes

USUAL_IMPORTANCE_CAP = 2.0

Baseline = Literal["mean", "leave_one_out"]
Scale = Literal["group", "batch", "none"]
Ratio = Literal["token", "sequence", "product"]
Clipping = Literal["objective", "weight"]
Aggregation = Literal["sequence", "token", "constant"]


@dataclass(frozen=True)
class Method:
    """The resolved values of the settings that a preset decides. The defaults are GRPO's."""

    baseline: Baseline = "mean"
    scale: Scale = "group"
    ratio: Ratio = "token"
    clipping: Clipping = "objective"
    clip: float = 0.2
    clip_high: float = 0.2
    aggregation: Aggregation = "sequence"
    rounds: int = 1


PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"scale": "none", "aggregation": "constant"},
    "dapo": {"clip_high": 0.28, "aggregation": "token", "rounds": 8},
    "gspo": {"ratio": "sequence", "clip": 3e-4, "clip_high": 4e-4},
    "cispo": {"clipping": "weight", "clip_high": 4.0, "aggregation": "token"},
    "rloo": {"baseline": "leave_one_out", "scale": "none", "ratio": "product"},
    # With an advantage of 1, the policy term is then each token's negative log-probability.
    "sft": {"clipping": "weight", "aggregation": "token"},
    "distill": {"aggregation": "token"},
}
# What shapes the policy term, and what shapes the advantage.
_OF_THE_LOSS, _OF_THE_ADVANTAGE = ("ratio", "clipping", "clip", "clip_high"), ("baseline", "scale")
_OF_SAMPLING = ("rounds", "spread_of", "updates", "passes", "kl", "advantage", "mask_truncated", "max_logprob_gap")


class Algorithm(Settings):
    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "sft", "distill"] = "grpo"
    """The [preset](algorithms.md) that decides the next eight settings where they are unset."""
    baseline: Baseline | None = None
    """What a reward is compared with: the mean of its group, or of the others in its group."""
    scale: Scale | None = None
    """The rewards whose standard deviation divides the advantage."""
    ratio: Ratio | None = None
    """The probability ratio: each token's own, or the geometric mean or the product over its completion."""
    clipping: Clipping | None = None
    """`objective` is PPO's clip. `weight` caps the ratio from above, and keeps every token's gradient."""
    clip: Annotated[float, Field(gt=0, lt=1)] | None = None
    """How far the ratio may fall below 1. The ratio is 1 in a step's first update."""
    clip_high: Positive | None = None
    """How far the ratio may rise above 1. Unset: the preset's value, or else the same as `clip`."""
    aggregation: Aggregation | None = None
    """How token losses are averaged: per completion, over all tokens, or over `rollout.max_new_tokens` (`constant`)."""
    rounds: Annotated[int, Field(ge=1, le=100)] | None = None
    """Dynamic sampling: generate up to this many batches, until `rollout.prompts` groups have rewards that differ."""
    spread_of: Text | None = None
    """The reward whose scores must differ for dynamic sampling. Unset: the total."""
    updates: Count = 1
    """Optimizer updates a step, each on its share of the groups."""
    passes: Annotated[int, Field(ge=1, le=100)] = 1
    """How often a step goes through its batch, with all its `updates` each time."""
    advantage: Text | None = None
    """[Your own function](own-method.md) from a group's rewards to its advantages, as `file.py:function`."""
    loss: Text | None = None
    """[Your own function](own-method.md) for the policy term of a completion's tokens, as `file.py:function`."""
    entropy_bonus: NonNegative = 0.0
    """Weight of the bonus for each token's entropy, which is computed over the whole vocabulary."""
    reward_weight: NonNegative = 1.0
    """With a `teacher`: the factor of the rewards' advantage. With 0, the rewards are only measured."""
    teacher_weight: Positive = 1.0
    """With a `teacher`: the factor of the reverse KL divergence from it."""
    kl: NonNegative = 0.0
    """Weight of the KL penalty towards the base model. Above 0, a second copy of the model is loaded."""
    kl_corrected: bool = False
    """Multiply the KL estimate by the token's ratio, which makes its gradient that of the divergence itself."""
    importance_cap: Annotated[float, Field(ge=1)] | Literal["auto"] | None = "auto"
    """Cap on the trainer/generator importance weight (TIS). `auto` is 2 with vLLM. Always on with staleness."""
    importance_ratio: Ratio = "token"
    """That weight: each token's own ratio, or the geometric mean or the product over its completion."""
    importance_outliers: Literal["truncate", "mask"] = "truncate"
    """A weight above the cap is cut down to it. `mask` instead leaves out what is above the cap, or below 1 / cap."""
    mask_truncated: bool = False
    """Completions that were cut off count in their group's baseline, and not in the loss."""
    max_logprob_gap: Positive | None = None
    """Largest trainer/generator gap, in nats a token. Unset: 0.01 (float32), 0.15 (bfloat16), +0.5 a version of age."""

    @property
    def method(self) -> Method:
        given = {field.name: value for field in fields(Method) if (value := getattr(self, field.name)) is not None}
        chosen = PRESETS[self.name] | given
        return Method(**{"clip_high": chosen.get("clip", Method.clip)} | chosen)

    @property
    def is_supervised(self) -> bool:
        return self.name == "sft"

    @property
    def optimizer_steps(self) -> int:
        """In one step of the run."""
        return self.updates * self.passes

    def in_force(self, *, uses_vllm: bool, is_stale: bool) -> Self:
        """A copy with `importance_cap` resolved to a number or None."""
        cap = self.importance_cap
        if cap in ("auto", None):
            is_wanted = is_stale or self._shapes_importance or (cap == "auto" and uses_vllm and not self.is_supervised)
            cap = USUAL_IMPORTANCE_CAP if is_wanted else None
        return self.model_copy(update={"importance_cap": cap})

    @property
    def _shapes_importance(self) -> bool:
        return (self.importance_ratio, self.importance_outliers) != ("token", "truncate")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        method, of_loss, of_advantage = (
            self.method,
            self.first_changed(*_OF_THE_LOSS),
            self.first_changed(*_OF_THE_ADVANTAGE),
        )
        importance = "importance_cap" if isinstance(self.importance_cap, float) else ""
        of_rl = (
            of_loss
            or of_advantage
            or importance
            or self.first_changed(*_OF_SAMPLING, "importance_ratio", "importance_outliers")
        )
        refuse_clashes(
            {
                "`clipping: weight` has no lower bound, so set `clip_high` and not `clip`": (
                    method.clipping == "weight" and self.clip
                ),
                "`spread_of` needs `rounds` above 1": self.spread_of and method.rounds == 1,
                "`importance_outliers: mask` needs an `importance_cap` above 1": (
                    self.importance_outliers == "mask" and self.importance_cap == 1
                ),
                "`kl_corrected` needs `kl` above 0": self.kl_corrected and not self.kl,
                f"`{of_loss}` shapes the built-in policy term, which `loss` replaces": self.loss and of_loss,
                f"`{of_advantage}` shapes the built-in advantage, which `advantage` replaces": (
                    self.advantage and of_advantage
                ),
                f"`sft` trains on given replies, so `{of_rl}` has no use": self.is_supervised and of_rl,
            }
        )
        return self
