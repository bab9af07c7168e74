"""A recipe's rewards, with their code."""

from dataclasses import dataclass
from pathlib import Path

from grpo.errors import BadInput, suggestion
from grpo.rewards.built_in import BUILT_IN
from grpo.rewards.settings import Reward
from grpo.user_code import Definition, digest, read_definition


@dataclass(frozen=True)
class RewardCode:
    rewards: list[Reward]
    definitions: list[Definition]

    @classmethod
    def read(cls, rewards: list[Reward], workdir: Path) -> "RewardCode":
        return cls(rewards, [_definition(reward, workdir) for reward in rewards])

    @property
    def fingerprints(self) -> list[str]:
        """Of what decides each function's scores."""
        return [
            digest((definition.function, definition.args, definition.code, reward.completions))
            for reward, definition in zip(self.rewards, self.definitions, strict=True)
        ]

    @property
    def fingerprint(self) -> str:
        return digest([self.fingerprints, [(reward.label, reward.weight) for reward in self.rewards]])


def _definition(reward: Reward, workdir: Path) -> Definition:
    if reward.name in BUILT_IN:
        return Definition(reward.label, "grpo.rewards.built_in", BUILT_IN[reward.name].__name__, reward.args)
    if found := read_definition("reward", reward.label, reward.name, reward.args, workdir):
        return found
    raise BadInput(
        f"`{reward.name}` is no reward. Use {', '.join(BUILT_IN)}, file.py:function or package.module:function."
        + suggestion(reward.name, BUILT_IN)
    )
