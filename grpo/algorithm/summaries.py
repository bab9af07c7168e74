"""What the flow knows of a group: a few numbers for each completion, and no tokens, text or images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from grpo.algorithm.rollouts import Completion, Ending, Group, GroupId, Score


class EpisodeSummary(NamedTuple):
    ending: Ending
    turns: int
    calls: int
    errors: int


class CompletionSummary(NamedTuple):
    tokens: int
    sampled_tokens: int
    """Without observations."""
    logprob: float
    """The sum over the sampled tokens."""
    truncated: bool
    episode: EpisodeSummary | None
    score: Score


@dataclass(frozen=True)
class GroupSummary:
    id: GroupId
    problem_index: int
    prompt_tokens: int
    completions: tuple[CompletionSummary, ...]

    def rewards(self, label: str | None = None) -> list[float | None]:
        """The totals, or the scores of one reward function."""
        return [c.score.total if label is None else c.score.parts.get(label) for c in self.completions]

    def has_spread(self, label: str | None = None) -> bool:
        return len(set(self.rewards(label)) - {None}) > 1

    def with_scores(self, scores: Iterable[Score]) -> "GroupSummary":
        pairs = zip(self.completions, scores, strict=True)
        return replace(self, completions=tuple(completion._replace(score=score) for completion, score in pairs))


def summary_of(group: Group) -> GroupSummary:
    return GroupSummary(group.id, group.problem_index, len(group.prompt_ids), (*map(_summary, group.completions),))


def _summary(completion: Completion) -> CompletionSummary:
    episode = completion.episode
    return CompletionSummary(
        tokens=len(completion.ids),
        sampled_tokens=int(completion.loss_mask.sum()),
        logprob=float(completion.logprobs[completion.loss_mask].sum(dtype=np.float64)),
        truncated=completion.truncated,
        episode=EpisodeSummary(episode.ending, episode.turns, episode.calls, episode.errors) if episode else None,
        score=completion.score,
    )
