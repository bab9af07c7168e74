"""Data types for a group that is not finished: all that it takes to go on with it, on any engine."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from grpo.algorithm.rollouts import GroupId
from grpo.turns.exchange import Answer


class Tokens(NamedTuple):
    """Sampled ids, each with its log-probability and the version of the policy that sampled it."""

    ids: np.ndarray = np.zeros(0, np.int32)
    logprobs: np.ndarray = np.zeros(0, np.float32)
    versions: np.ndarray = np.zeros(0, np.int32)

    def followed_by(self, more: "Tokens") -> "Tokens":
        return Tokens(*map(np.concatenate, zip(self, more, strict=True)))


@dataclass
class EpisodeLog:
    """What has happened in an episode. A plain completion has at most one reply, and no answers."""

    opening: Answer | None = None
    """From the environment's `reset`."""
    replies: list[Tokens] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    """One for each reply, except the last if that has ended the episode or still waits for its answer."""
    begun: Tokens = field(default_factory=Tokens)
    """The reply under way."""
    is_closed: bool = False
    experts: np.ndarray | None = None


@dataclass(frozen=True)
class UnfinishedGroup:
    id: GroupId
    opening: str | None
    """The environment's first observation, which is part of the prompt."""
    episodes: list[EpisodeLog]
    prompt_experts: np.ndarray | None = None

    @property
    def oldest_version(self) -> int | None:
        sampled = (tokens for log in self.episodes for tokens in (*log.replies, log.begun) if len(tokens.ids))
        return min((int(tokens.versions[0]) for tokens in sampled), default=None)
