"""Copies code to where workers on other nodes, or in another Python environment, can import it."""

import shutil
from dataclasses import replace
from pathlib import Path

from checkpoints.files import whole_folder
from grpo.rewards.code import RewardCode

_PACKAGES = ("gpu", "checkpoints", "grpo")
_ONLY_SOURCE = shutil.ignore_patterns("__pycache__")
_MOST_REWARD_FILES = 2000


def ship_packages(target: Path) -> Path:
    """Those that know nothing of Prefect. Workers then run the very code of the flow, whatever they have installed."""
    with whole_folder(target) as scratch:
        for package in _PACKAGES:
            shutil.copytree(Path(__file__).parents[2] / package, scratch / package, ignore=_ONLY_SOURCE)
    return target


def ship_rewards(code: RewardCode, target: Path) -> RewardCode:
    """The modules and packages beside each reward's file, for a node that cannot see its folder."""
    copies: dict[Path, Path] = {}
    with whole_folder(target) as scratch:
        for folder in dict.fromkeys(Path(d.folder) for d in code.definitions if d.folder):
            packages = [marker.parent for marker in folder.glob("*/__init__.py")]
            files = [*folder.glob("*.py"), *(file for package in packages for file in package.rglob("*.py"))]
            name = str(len(copies))
            copies[folder] = target / name
            for file in files[:_MOST_REWARD_FILES]:
                copy = scratch / name / file.relative_to(folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
    shipped = [replace(d, copy_of_folder=str(copies[Path(d.folder)])) if d.folder else d for d in code.definitions]
    return replace(code, definitions=shipped)
