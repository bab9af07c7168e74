"""The `environment` and `turns` sections of a recipe."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from grpo.config.settings import Count, Positive, Settings, Text


class Environment(Settings):
    name: Text
    """A [class with `reset` and `step`](tools.md), as `file.py:Class` or `package.module:Class`."""
    args: dict[str, Any] = {}
    """Keyword arguments of the class."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Turns(Settings):
    max: Annotated[int, Field(ge=1, le=10_000)] = 8
    """Replies of the model in one episode. `rollout.max_new_tokens` bounds its tokens, with the observations'."""
    max_reply_tokens: Count | None = None
    """One reply is cut off here. What there is of it still goes to the tools or the environment."""
    max_observation_tokens: Annotated[int, Field(ge=16)] = 512
    """Of a longer result or observation, the model gets the start and the end."""
    timeout: Positive = 30.0
    """Seconds for one call of a tool, or of the environment."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 256
    """Episodes that an engine plays at once, but at least a group. Each has a process."""
