"""What an episode asks of its tools, its environment or its agent, and what comes back."""

from dataclasses import dataclass, field
from typing import Any

from grpo.data.problems import Row

MAX_OBSERVATION_CHARACTERS = 1_000_000
CUT = " [...] "


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    flaw: str | None = None
    """Why the call could not be parsed."""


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
class Respond:
    response: str
    """To the agent's latest request: a chat completion or an error, as JSON."""


@dataclass(frozen=True)
class Close:
    pass


Question = Reset | Step | UseTools | Respond | Close


@dataclass(frozen=True)
class Answer:
    observations: list[str]
    """One result for each tool call, or the environment's single observation."""
    reward: float | None = 0.0
    is_done: bool = False
    errors: int = 0
    failure: str | None = None
    """How the environment failed, if it did."""
    request: str | None = None
    """An agent's next `ChatRequest`, as JSON."""
    refusals: list[str] = field(default_factory=list, repr=False)
    """Why its endpoint has refused requests so far. A replay does not compare these."""
