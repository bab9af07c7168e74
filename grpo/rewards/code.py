"""The user's reward files, read once a run, so that every scorer runs the code that the journal names."""

import hashlib
import importlib.util
import re
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from grpo.errors import BadInput, suggestion
from grpo.rewards.built_in import BUILT_IN
from grpo.rewards.functions import Definition
from grpo.rewards.settings import Reward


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
            _digest((definition.function, definition.args, definition.code, reward.completions))
            for reward, definition in zip(self.rewards, self.definitions, strict=True)
        ]

    @property
    def fingerprint(self) -> str:
        return _digest([self.fingerprints, [(reward.label, reward.weight) for reward in self.rewards]])


def _definition(reward: Reward, workdir: Path) -> Definition:
    place, _, function = reward.name.rpartition(":")
    if reward.name in BUILT_IN:
        return Definition(reward.label, "grpo.rewards.built_in", BUILT_IN[reward.name].__name__, reward.args)
    if place.endswith(".py"):
        try:
            return Definition(
                reward.label, place, function, reward.args, Path(place).read_bytes(), str(Path(place).parent)
            )
        except OSError as error:
            raise BadInput(f"The reward file {place} cannot be read: {error.strerror}.") from None
    if not re.fullmatch(r"\w+(\.\w+)*", place) or function == "":
        raise BadInput(
            f"`{reward.name}` is no reward. Use {', '.join(BUILT_IN)}, file.py:function or package.module:function."
            + suggestion(reward.name, BUILT_IN)
        )
    return Definition(reward.label, place, function, reward.args, _module_code(place, workdir), str(workdir))


def _module_code(module: str, workdir: Path) -> bytes | None:
    """Found without importing anything. A scorer says so if it cannot import the module."""
    top, *inner = module.split(".")
    spec = PathFinder.find_spec(top, [str(workdir)])
    if spec is None or spec.origin is None:  # A plain folder of that name gives way to an installed package.
        spec = importlib.util.find_spec(top) or spec
    for name in inner:
        spec = spec and PathFinder.find_spec(name, list(spec.submodule_search_locations or ()))
    return Path(spec.origin).read_bytes() if spec and spec.has_location and spec.origin else None


def _digest(described: object) -> str:
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]
