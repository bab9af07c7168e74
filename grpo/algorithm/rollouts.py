"""Data types for rollouts: `Group`, `Completion` and `Sampling`. A group is one prompt with its completions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from grpo.data.problems import Messages, Problem

Ending = Literal["answered", "done", "turns", "tokens", "lost"]
TOKEN_ARRAYS = {"logprobs": np.float32, "loss_mask": np.bool_, "versions": np.int32}
"""A completion's arrays with a value for each id. The journal stores each in a column of that name."""
STEPS_BETWEEN_PAUSES = 1024
"""The most tokens that a generator without continuous batching draws in one go, if it may be paused."""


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
    records_experts: bool = False
    may_pause: bool = False
    """With partial rollouts: a completion may be interrupted, and go on under other weights."""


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
    answer: str | None = None
    """For a majority vote: the answer that a reward has extracted. Empty if the reply gives none."""

    def as_tuple(self) -> tuple[object, ...]:
        return (self.total, self.parts) if self.answer is None else (self.total, self.parts, self.answer)

    def __reduce__(self) -> tuple[type["Score"], tuple[object, ...]]:
        """Smaller than a dataclass's own pickle. Thousands of these pass through the flow in a step."""
        return Score, self.as_tuple()


class Outcome(NamedTuple):
    """All that an advantage may depend on, of one completion."""

    score: Score
    tokens: int
    truncated: bool


@dataclass(frozen=True)
class Episode:
    """What happened in a completion that used tools or an environment, or that an agent has asked for."""

    messages: Messages
    """The model's replies, and what it was shown between them."""
    ending: Ending
    reward: float | None = None
    """The sum of the rewards that the environment gave, or what the agent returned."""
    calls: int = 0
    errors: int = 0
    """Calls that were malformed, raised, or ran out of time."""
    failure: str | None = None
    """How the environment failed, if the ending is `lost`."""

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.messages)


@dataclass(frozen=True, eq=False)
class Completion:
    """Token ids that continue the group's prompt or branch from it, with the per-token arrays in `TOKEN_ARRAYS`."""

    ids: np.ndarray
    """As sampled, with the stop token if one came, and with the observations between the replies."""
    logprobs: np.ndarray
    """The log-probability of each id under the distribution that it was sampled from."""
    loss_mask: np.ndarray
    """True for the ids that the model chose itself."""
    text: str
    """The text of the last reply."""
    truncated: bool
    score: Score = Score(None)
    episode: Episode | None = None
    begins_in_reasoning: bool = False
    """True if the chat template opened a reasoning block, such as `<think>`, before `text`."""
    versions: np.ndarray | None = None
    """For each id, the version of the policy that sampled it. None for a made-up completion."""
    experts: np.ndarray | None = None
    """With router replay: the generator's choices for each id but the last, as ids x layers with experts x choices."""
    parents: np.ndarray | None = None
    """If it branches: for each id, the place of the one that it follows, counted from the start of the prompt.

    That is always an earlier place, or -1 for an id that follows nothing. None is one sequence after the whole prompt.
    """
    teacher_logprobs: np.ndarray | None = None
    """For each id, once a teacher has scored the completion."""

    def parents_after(self, prompt_tokens: int) -> np.ndarray:
        return prompt_tokens - 1 + np.arange(len(self.ids)) if self.parents is None else self.parents

    @property
    def transcript(self) -> str:
        """The whole exchange as text, for people to read."""
        if self.episode is None:
            return self.text
        return "\n".join(f"{message['role']}: {message['content']}" for message in self.episode.messages)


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
    images: tuple[bytes, ...] = ()
    whole: tuple[Outcome, ...] = ()
    """If the group is split over replicas: the outcomes of all its completions."""
    places: Sequence[int] = ()
    """Those of `completions` in `whole`."""
    prompt_experts: np.ndarray | None = None
    """As a completion's `experts`, for each id of the prompt."""
    set: str | None = None
    """The name of its data set, if the recipe names any."""

    def rewards(self) -> list[float | None]:
        return [completion.score.total for completion in self.completions]

    def outcomes(self) -> tuple[Outcome, ...]:
        return self.whole or tuple(Outcome(c.score, int(c.loss_mask.sum()), c.truncated) for c in self.completions)

    def sequence_to(self, completion: Completion, index: int) -> np.ndarray:
        """The places, counted from the start of the prompt, of that id of the completion and of all that it follows."""
        prompt, places = len(self.prompt_ids), [len(self.prompt_ids) + index]
        parents = completion.parents_after(prompt)
        while places[-1] >= prompt:
            places.append(int(parents[places[-1] - prompt]))
        return np.r_[: places[-1] + 1, places[-2::-1]].astype(int)

    def with_scores(self, scores: Iterable[Score]) -> "Group":
        pairs = zip(self.completions, scores, strict=True)
        return replace(self, completions=tuple(replace(completion, score=score) for completion, score in pairs))
