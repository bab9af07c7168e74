"""The limits on scoring. They hold for a whole batch or run, however many nodes score."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from grpo.algorithm.batch import losses_allowed
from grpo.algorithm.rollouts import Score
from grpo.config.recipe import Recipe
from grpo.errors import RewardFailed
from grpo.rewards.settings import Reward

ASYNC_CONCURRENCY = 32


class ScoredGroup(NamedTuple):
    name: str
    scores: list[Score] | None
    """None if its batch was aborted."""
    gave_up: list[str]
    """For each answer that a built-in reward gave up on, that reward's label."""
    lost_episodes: list[str]
    """For each episode that lost its environment, the cause."""


class FailedCall(NamedTuple):
    """One that will not be tried again."""

    name: str
    """Of its group."""
    label: str
    completions: int
    kind: str
    description: str


def most_scorers(recipe: Recipe) -> int:
    """The most that can share the recipe's limits on concurrency, with at least one call each."""
    limits = (recipe.cluster.scorers, *(reward.concurrency for one in recipe.sets for reward in one.rewards))
    return min(limit or ASYNC_CONCURRENCY for limit in limits)


def share_of(total: int, scorer: int, scorers: int) -> int:
    return total // scorers + (scorer < total % scorers)


class BatchOutcome:
    """Collects what the scorers report of a batch, and decides whether the run can go on."""

    def __init__(self, rewards: Mapping[str, Reward], completions: int) -> None:
        self._rewards, self._size = rewards, completions
        self.due = dict.fromkeys(rewards, completions)
        """The completions that each reward is to score, and that its limits are shares of."""
        self.scores: dict[str, list[Score]] = {}
        self._failed: dict[str, list[FailedCall]] = defaultdict(list)
        self._gave_up: Counter[str] = Counter()
        self._lost_episodes: list[str] = []

    def add(self, report: ScoredGroup | FailedCall) -> None:
        """Raises `RewardFailed` once more has failed than may."""
        if isinstance(report, FailedCall):
            self._add_failure(report)
        elif report.scores is not None:
            self.scores[report.name] = report.scores
            self._gave_up.update(report.gave_up)
            self._lost_episodes += report.lost_episodes

    def forget(self, name: str) -> None:
        """For a group that is to be scored again from its start."""
        for calls in self._failed.values():
            calls[:] = [call for call in calls if call.name != name]

    @property
    def warnings(self) -> list[str]:
        found = [
            f"{sum(call.completions for call in calls)} of {self._size} completions go without a reward. "
            + calls[0].description.partition("\n")[0][:500]
            for calls in self._failed.values()
            if calls
        ]
        for label, count in self._gave_up.items():
            what = "answers were too large or too broken to compare, and have scored 0"
            found.append(f"For the reward `{label}`, {count} of {self._size} {what}.")
        if lost := self._lost_episodes:
            found.append(f"{len(lost)} of {self._size} episodes go without a reward. {lost[0]}.")
        return found

    def _add_failure(self, call: FailedCall) -> None:
        self._failed[call.label].append(call)
        count, share = sum(one.completions for one in self._failed[call.label]), self._rewards[call.label].max_missing
        due = self.due[call.label]
        if call.kind == "wrong type":
            allowed = 0
        elif share is not None:
            allowed = math.floor(round(share * due, 6))
        else:
            is_lost = call.kind in ("timeout", "crash")
            allowed = losses_allowed(due, call.completions) if is_lost else 0
        if count > allowed:
            too_many = f"Calls for {count} of {due} completions have failed, and `max_missing` allows {allowed}. "
            raise RewardFailed(too_many * bool(allowed) + call.description)
