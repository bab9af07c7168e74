"""Copies code to where workers on other nodes, or in another Python environment, can import it."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from checkpoints.files import whole_folder
from grpo.algorithm.method_code import MethodCode
from grpo.config.user_code import Definition
from grpo.rewards.code import RewardCode
from grpo.turns.code import TurnCode

_PACKAGES = ("gpu", "checkpoints", "grpo", "grpoflow")
_ONLY_SOURCE = shutil.ignore_patterns("__pycache__")
_MOST_USER_FILES = 2000


def ship_packages(target: Path) -> Path:
    """Those that know nothing of Prefect. Workers then run the very code of the flow, whatever they have installed."""
    with whole_folder(target) as scratch:
        for package in _PACKAGES:
            shutil.copytree(Path(__file__).parents[2] / package, scratch / package, ignore=_ONLY_SOURCE)
    return target


class UserCode(NamedTuple):
    rewards: RewardCode
    turns: TurnCode
    method: MethodCode


def ship_user_code(code: UserCode, target: Path) -> UserCode:
    """The modules and packages beside each of the user's files, for a node that cannot see its folder."""
    copies: dict[Path, Path] = {}
    with whole_folder(target) as scratch:
        for folder in dict.fromkeys(Path(d.folder) for part in code for d in part.definitions if d.folder):
            packages = [marker.parent for marker in folder.glob("*/__init__.py")]
            files = [*folder.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
            name = str(len(copies))
            copies[folder] = target / name
            for file in files[:_MOST_USER_FILES]:
                copy = scratch / name / file.relative_to(folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)  # With its mode, as it may hold a key.

    def shipped(own: Definition) -> Definition:
        return replace(own, copy_of_folder=str(copies[Path(own.folder)])) if own.folder else own

    rewards, turns, method = code
    return UserCode(
        replace(rewards, definitions=[*map(shipped, rewards.definitions)]),
        turns.changed(shipped),
        MethodCode(method.advantage and shipped(method.advantage), method.loss and shipped(method.loss)),
    )
