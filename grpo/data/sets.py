"""A run's data sets, each with the settings that hold for it. A single source is one set without a name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo.data.problems import TRAIN, SetId
from grpo.data.set_settings import EvalSet
from grpo.data.settings import Data
from grpo.rewards.settings import Reward, pass_marks
from grpo.turns.settings import Environment

_READING = ("prompt_column", "answer_column", "completion_column", "image_column", "template", "system_prompt")


@dataclass(frozen=True)
class ResolvedSet:
    id: SetId
    source: str | None
    """None for the rows that `data.holdout` keeps back from the training set of this name."""
    subset: str | None
    split: str | None
    revision: str | None
    weight: float
    reading: dict[str, Any]
    """The settings that turn a row into a problem."""
    rewards: list[Reward]
    tools: list[str]
    environment: Environment | None

    @property
    def pass_marks(self) -> dict[str, float]:
        return pass_marks(self.rewards)

    def changed_by(self, own: EvalSet, id: SetId) -> "ResolvedSet":
        given = {key: value for key in _READING if (value := getattr(own, key)) is not None}
        given |= {"system_prompt": None} if own.system_prompt is False else {}
        environment = self.environment if own.environment is None else own.environment or None
        inherited = [reward for reward in self.rewards if environment or reward.name != "environment"]
        rewards = inherited if own.rewards is None else own.rewards
        if environment and all(reward.name != "environment" for reward in rewards):
            rewards = [*rewards, Reward(name="environment")]
        return ResolvedSet(
            *(id, own.source, own.subset, own.split, own.revision, getattr(own, "weight", 1.0)),
            *(self.reading | given, rewards, self.tools if own.tools is None else own.tools, environment),
        )


def resolve_sets(
    data: Data, rewards: Sequence[Reward] = (), tools: Sequence[str] = (), environment: Environment | None = None
) -> list[ResolvedSet]:
    """Those for training, and then those for evaluation, which start from a training set of the same name."""
    source, reading = data.train if isinstance(data.train, str) else None, data.model_dump(include={*_READING})
    usual = ResolvedSet(
        TRAIN, source, data.subset, data.train_split, data.revision, 1.0, reading, [*rewards], [*tools], environment
    )
    listed = data.train if isinstance(data.train, list) else []
    train = [usual] if source else [usual.changed_by(own, SetId("train", own.name)) for own in listed]
    named = {one.id.name: one for one in train}
    if isinstance(data.eval, list):
        return train + [named.get(own.name, usual).changed_by(own, SetId("eval", own.name)) for own in data.eval]
    if data.holdout:
        return train + [replace(one, id=SetId("eval", one.id.name), source=None) for one in train]
    if not data.has_eval:
        return train
    is_same = data.eval in (None, source)
    subset, revision = data.eval_subset or (data.subset if is_same else None), data.revision if is_same else None
    place: dict[str, Any] = {"source": data.eval or source, "subset": subset, "revision": revision}
    return [*train, replace(usual, id=SetId("eval", None), split=data.eval_split, **place)]
