"""The completions that the report and the Prefect UI show, with all that it takes to see why each got its reward."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from checkpoints.journal.entry import StoredGroup
from checkpoints.journal.journal import Journal
from checkpoints.lines import Line
from checkpoints.run_folder import RunFolder
from grpo.algorithm.rollouts import Completion, Group
from grpo.config.recipe import Recipe
from grpo.data.problems import Split
from grpo.errors import Damaged
from grpo.rewards.explaining import explained

_OF_EACH_KIND, _SETS = 3, 20


class SetView(NamedTuple):
    """What the journal does not hold of a set's groups."""

    system_prompt: str | None
    weights: dict[str, float]

    def system_prompt_of(self, prompt: str) -> str | None:
        """A row's own system message takes its place, and is part of the prompt."""
        return None if prompt.startswith("system: ") else self.system_prompt


class SetViews:
    """A run's sets, as they were at each step."""

    def __init__(self, folder: RunFolder, recipe: Recipe, split: Split) -> None:
        self._sets = recipe.sets_of(split)
        changes = (event for event in folder.events.read() if event["event"] == "changed")
        self._changed_after = max((event["step"] for event in changes if _may_change_the_prompt(event)), default=-1)

    def at(self, step: int) -> dict[str | None, SetView]:
        """A system prompt is left out for the steps that may have had another."""
        return {
            one.id.name: SetView(
                one.reading["system_prompt"] if step > self._changed_after else None,
                {reward.label: reward.weight for reward in one.rewards},
            )
            for one in self._sets
        }


def _may_change_the_prompt(change: Line) -> bool:
    return change["key"].endswith("system_prompt") or change["key"] in ("data.train", "data.eval")


class Sample(NamedTuple):
    group: Group
    completion: Completion
    system_prompt: str | None
    reasons: list[str]

    @classmethod
    def of(cls, group: Group, at: int, views: dict[str | None, SetView]) -> "Sample":
        view, completion = views[group.set], group.completions[at]
        return cls(group, completion, view.system_prompt_of(group.prompt), explained(completion.score, view.weights))


class Extremes(NamedTuple):
    step: int
    set: str | None
    best: list[Sample]
    worst: list[Sample]
    """Each has a lower reward than any of the best. It is empty if all rewards are equal."""


def latest_extremes(journal: Journal, sets: SetViews) -> list[Extremes]:
    """For each set, of the latest scored step. They are picked from summaries, so few groups are read."""
    for step in journal.steps()[:-3:-1]:
        with suppress(Damaged):
            groups = entry.groups if (entry := journal.entry(step)) and entry.stamp.scored else []
            found, views = [], sets.at(step)
            for name in [*views][:_SETS]:
                best, worst = _picked([group for group in groups if group.summary.set == name])
                picked = [*best, *worst]
                read = journal.read_groups(group for group, _ in picked)
                samples = [Sample.of(group, at, views) for group, (_, at) in zip(read, picked, strict=True)]
                found += [Extremes(step, name, samples[: len(best)], samples[len(best) :])] if best else []
            if found:
                return found
    return []


def _picked(groups: Sequence[StoredGroup]) -> tuple[list[tuple[StoredGroup, int]], list[tuple[StoredGroup, int]]]:
    """At most one completion of a group is among the best, and one among the worst."""
    scored = [[(r, at, group) for at, r in enumerate(group.summary.rewards()) if r is not None] for group in groups]
    if not (rewards := [reward for own in scored for reward, _, _ in own]):
        return [], []
    middle = min(rewards) / 2 + max(rewards) / 2
    tops = sorted((max(own, key=lambda one: one[0]) for own in scored if own), key=lambda one: -one[0])
    bottoms = sorted((min(own, key=lambda one: one[0]) for own in scored if own), key=lambda one: one[0])
    return (
        [(group, at) for reward, at, group in tops[:_OF_EACH_KIND] if reward >= middle],
        [(group, at) for reward, at, group in bottoms[:_OF_EACH_KIND] if reward < middle],
    )


def shortened(text: str, characters: int = 4000) -> str:
    """Cuts out the middle, because the answer is at the end."""
    if len(text) <= characters:
        return text
    gap = f"[… {len(text) - characters:,} more characters, which `grpoflow view` shows …]"
    return f"{text[: characters // 2]}\n{gap}\n{text[-characters // 2 :]}"
