"""What an episode asks of its tools and its environment, and what comes back."""

from dataclasses import dataclass
from typing import Any

from grpo.data.problems import Row

MAX_OBSERVATION_CHARACTERS = 1_000_000
CUT = " [...] "


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    flaw: str | None = None
    """Why it could not be read."""


@dataclass(frozen=True)
class Reset:
    row: Row


@dataclass(frozen=True)
class Step:
    action: str


@dataclass(frozen=True)
class UseTools:
    calls: list[ToolCall]


@dataclass(frozen=True)
class Close:
    pass


Question = Reset | Step | UseTools | Close


@dataclass(frozen=True)
class Answer:
    observations: list[str]
    """One for each call, or the environment's."""
    reward: float = 0.0
    is_done: bool = False
    errors: int = 0
    failure: str | None = None
    """What became of the environment, if it is gone."""
