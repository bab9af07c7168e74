"""An entry of a recipe's `rewards`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from grpo.config.settings import Positive, Settings, Text

_CHECK_THE_ANSWER = ("exact", "number", "math", "choice", "code")


class Reward(Settings):
    name: Text
    """A built-in reward, `file.py:function` or `package.module:function`. A bare string in `rewards` is this name."""
    metric: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    """The name under which its scores are logged, as `reward/NAME`. Unset: the function's name."""
    weight: float = 1.0
    """Its factor in the sum of rewards."""
    pass_mark: float | None = None
    """The least score with which a completion [counts as right](evaluation.md#what-passes), before `weight`."""
    args: dict[str, Any] = {}
    """Further keyword arguments of the function, or those of a function or class that makes it."""
    completions: Literal["auto", "text", "messages"] = "auto"
    """The form of TRL's `prompts` and `completions`. `auto` is messages for a conversation, or if annotated so."""
    timeout: Positive = 120.0
    """Seconds for one call."""
    retries: Annotated[int, Field(ge=0, le=20)] = 0
    """How often a failed call is tried again, after 0.5 s and then twice as long each time."""
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    """Concurrent calls. Unset: 32 for an async function; plain functions share `cluster.scorers` between them."""
    max_missing: Annotated[float, Field(ge=0, le=1)] | None = None
    """The share of its calls in a batch that may fail. Unset: none by an exception, a tenth by timeouts and crashes."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def label(self) -> str:
        return self.metric or self.name.rpartition(":")[2]


def pass_marks(rewards: Sequence[Reward]) -> dict[str, float]:
    """By label, the scores that a completion must reach to count as right. Empty if that is not known."""
    given = {reward.label: reward.pass_mark for reward in rewards if reward.pass_mark is not None}
    checking = [reward.label for reward in rewards if len(rewards) == 1 or reward.name in _CHECK_THE_ANSWER]
    return given or dict.fromkeys(checking if len(checking) == 1 else (), 1.0)
