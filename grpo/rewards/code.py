"""A recipe's rewards, with their code."""

from dataclasses import dataclass, replace
from functools import cached_property

from grpo.config.redaction import resolved
from grpo.config.user_code import CodeReader, Definition, digest
from grpo.errors import BadInput, suggestion
from grpo.rewards.built_in import BUILT_IN
from grpo.rewards.settings import Reward


@dataclass(frozen=True)
class RewardCode:
    rewards: list[Reward]
    definitions: list[Definition]

    @classmethod
    def read(cls, rewards: list[Reward], reader: CodeReader) -> "RewardCode":
        return cls(rewards, [_definition(reward, reader) for reward in rewards])

    @property
    def fingerprints(self) -> list[str]:
        """A hash, for each reward function, of everything that decides its scores."""
        pairs = zip(self.rewards, self.definitions, strict=True)
        return [digest((*definition.identity, reward.completions)) for reward, definition in pairs]

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.fingerprints, [(reward.label, reward.weight) for reward in self.rewards]])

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
