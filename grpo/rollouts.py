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
    """None if no reward gave a score. The completion then takes no part in training."""
    parts: dict[str, float | None] = field(default_factory=dict)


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


def reward_means(groups: list[Group]) -> dict[str, float | None]:
    """`mean` for the total, and one entry a reward function. Missing scores are left out."""
    scores = [completion.score for group in groups for completion in group.completions]
    columns = {"mean": [score.total for score in scores]}
    columns |= {label: [score.parts.get(label) for score in scores] for label in scores[0].parts}
    given = {label: [value for value in values if value is not None] for label, values in columns.items()}
    return {label: sum(values) / len(values) if values else None for label, values in given.items()}
