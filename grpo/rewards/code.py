"""A recipe's rewards, with their code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from grpo.config.redaction import resolved
from grpo.config.user_code import CodeReader, Definition, digest
from grpo.data.problems import SetId
from grpo.errors import BadInput, suggestion
from grpo.rewards.built_in import BUILT_IN
from grpo.rewards.settings import Reward


@dataclass(frozen=True)
class RewardCode:
    """A function that several sets use is there once, so that they share its processes and its limits."""

    rewards: list[Reward]
    definitions: list[Definition]
    """For each of those. Their labels differ, even where two sets log different functions under one name."""
    of_sets: dict[SetId, list[tuple[int, Reward]]]
    """Each set's rewards, with their own weights, and their places in the lists above."""

    @classmethod
    def read(cls, sets: Mapping[SetId, Sequence[Reward]], reader: CodeReader) -> "RewardCode":
        code = cls([], [], {data_set: [] for data_set in sets})
        for data_set, reward in ((data_set, reward) for data_set, own in sets.items() for reward in own):
            function = reward.model_copy(update={"weight": 1.0, "pass_mark": None})
            if (
                at := next(
                    (at for at, one in enumerate(code.rewards) if one.model_dump() == function.model_dump()), None
                )
            ) is None:
                is_taken = any(one.label == reward.label for one in code.rewards)
                label = f"{reward.label} of {data_set.split}/{data_set.name or ''}" if is_taken else reward.label
                at = len(code.rewards)
                code.rewards.append(function)
                code.definitions.append(replace(_definition(reward, reader), label=label))
            code.of_sets[data_set].append((at, reward))
        return code

    @property
    def by_label(self) -> dict[str, Reward]:
        """By the labels of the definitions."""
        return {definition.label: reward for reward, definition in zip(self.rewards, self.definitions, strict=True)}

    @property
    def fingerprints(self) -> list[str]:
        """A hash, for each reward function, of everything that decides its scores."""
        pairs = zip(self.rewards, self.definitions, strict=True)
        return [digest((*definition.identity, reward.completions)) for reward, definition in pairs]

    @cached_property
    def fingerprint(self) -> str:
        functions = self.fingerprints
        each = [
            digest([[functions[at] for at, _ in own], [(reward.label, reward.weight) for _, reward in own]])
            for own in self.of_sets.values()
        ]
        return each[0] if len(set(each)) == 1 else digest(each)

    def only(self, data_set: SetId, at: int, reward: Reward) -> "RewardCode":
        return RewardCode([reward], [self.definitions[at]], {data_set: [(0, reward)]})

    def without_imports(self) -> "RewardCode":
        return replace(self, definitions=[replace(definition, imports={}) for definition in self.definitions])


def _definition(reward: Reward, reader: CodeReader) -> Definition:
    if reward.name in BUILT_IN:
        function, arguments = BUILT_IN[reward.name].__name__, resolved(reward.args)
        return Definition(
            reward.label, "grpo.rewards.built_in", function, reward.args, arguments=arguments, secrets=reader.secrets
        )
    if found := reader.read("reward", reward.label, reward.name, reward.args):
        return found
    raise BadInput(
        f"`{reward.name}` is no reward. Use {', '.join(BUILT_IN)}, file.py:function or package.module:function."
        + suggestion(reward.name, BUILT_IN)
    )
