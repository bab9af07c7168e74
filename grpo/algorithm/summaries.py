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
    teacher_logprob: float | None = None
    """The sum over the sampled tokens, once a teacher has scored them."""

    @property
    def loss(self) -> float:
        """Summed over the tokens: the KL estimate from its teacher, or else the negative log-probability."""
        return -self.logprob if self.teacher_logprob is None else self.logprob - self.teacher_logprob


@dataclass(frozen=True)
class GroupSummary:
    id: GroupId
    problem_index: int
    prompt_tokens: int
    completions: tuple[CompletionSummary, ...]
    set: str | None = None

    @property
    def has_teacher_scores(self) -> bool:
        return self.completions[0].teacher_logprob is not None

    def rewards(self, label: str | None = None) -> list[float | None]:
        """The totals, or the scores of one reward function."""
        return [c.score.total if label is None else c.score.parts.get(label) for c in self.completions]

    def has_spread(self, label: str | None = None) -> bool:
        return len(set(self.rewards(label)) - {None}) > 1

    def with_scores(self, scores: Iterable[Score]) -> "GroupSummary":
        pairs = zip(self.completions, scores, strict=True)
        return replace(self, completions=tuple(completion._replace(score=score) for completion, score in pairs))


def summary_of(group: Group) -> GroupSummary:
    completions = tuple(map(_summary, group.completions))
    return GroupSummary(group.id, group.problem_index, len(group.prompt_ids), completions, group.set)


def _summary(completion: Completion) -> CompletionSummary:
    episode, teacher = completion.episode, completion.teacher_logprobs
    return CompletionSummary(
        tokens=len(completion.ids),
        sampled_tokens=int(completion.loss_mask.sum()),
        logprob=float(completion.logprobs[completion.loss_mask].sum(dtype=np.float64)),
        truncated=completion.truncated,
        episode=EpisodeSummary(episode.ending, episode.turns, episode.calls, episode.errors) if episode else None,
        score=completion.score,
        teacher_logprob=None if teacher is None else float(teacher[completion.loss_mask].sum(dtype=np.float64)),
    )
