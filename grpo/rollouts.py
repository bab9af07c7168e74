"""The nouns of a step. The unit of work is the group: one prompt and its completions."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from grpo.problems import Problem


class GroupId(NamedTuple):
    step: int
    round: int
    slot: int


@dataclass(frozen=True)
class Sampling:
    completions: int
    max_new_tokens: int
    temperature: float
    """0 is greedy."""
    top_p: float = 1.0
    top_k: int | None = None


@dataclass(frozen=True)
class Assignment:
    """A group that is yet to be generated."""

    id: GroupId
    problem_index: int
    problem: Problem
    seed: int


@dataclass(frozen=True)
class Score:
    total: float | None
    """None if no reward gave a score, or one failed. The completion then takes no part in training."""
    parts: dict[str, float | None] = field(default_factory=dict)
    """Each function's score by its label, and what else it reported as `label/name`."""


@dataclass(frozen=True, eq=False)
class Completion:
    ids: np.ndarray
    """As sampled, with the stop token if one came."""
    logprobs: np.ndarray
    """Of each id under the distribution that it was sampled from."""
    loss_mask: np.ndarray
    """True for the ids that the model chose itself."""
    text: str
    truncated: bool
    score: Score = Score(None)


@dataclass(frozen=True, eq=False)
class Group:
    id: GroupId
    problem_index: int
    prompt: str
    prompt_ids: np.ndarray
    completions: tuple[Completion, ...]
    answer: str | None = None
    """The reference answer, for people who read the journal."""
    batch_deviation: float | None = None
    """The standard deviation of the whole step's rewards. The group carries it to whichever worker trains it."""

    def rewards(self, label: str | None = None) -> list[float | None]:
        return [c.score.total if label is None else c.score.parts.get(label) for c in self.completions]

    def has_spread(self, label: str | None = None) -> bool:
        return len(set(self.rewards(label)) - {None}) > 1
