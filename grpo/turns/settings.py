"""The `environment`, `agent` and `turns` sections of a recipe."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from grpo.config.settings import Count, Positive, Settings, Text

AGENT_REQUEST_TOKENS = 4096
"""The longest request of an agent, unless `data.max_prompt_tokens` is set."""


class Environment(Settings):
    name: Text
    """A [class with `reset` and `step`](tools.md), as `file.py:Class` or `package.module:Class`."""
    args: dict[str, Any] = {}
    """Keyword arguments of the class."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Agent(Environment):
    name: Text
    """A [function that takes an OpenAI client](agents.md), as `file.py:function` or `package.module:function`."""
    args: dict[str, Any] = {}
    """Further keyword arguments of the function."""


class Turns(Settings):
    max: Annotated[int, Field(ge=1, le=10_000)] = 8
    """Replies of the model in one episode. `rollout.max_new_tokens` bounds its tokens, with the observations'."""
    max_reply_tokens: Count | None = None
    """One reply is cut off here. What there is of it still goes to the tools or the environment."""
    max_observation_tokens: Annotated[int, Field(ge=16)] = 512
    """Of a longer result or observation, the model gets the start and the end."""
    timeout: Positive = 30.0
    """Seconds for one call of a tool or of the environment, or for an agent's work between two requests."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 256
    """Episodes that an engine plays at once, but at least a group. Each has a process."""
