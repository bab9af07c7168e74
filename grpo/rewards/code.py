"""The user's reward files, read once a run, so that every scorer runs the code that the journal names."""

import hashlib
import sys
import traceback
import types
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grpo.errors import BadInput, suggestion
from grpo.recipe import Reward
from grpo.rewards.built_in import BUILT_IN


@dataclass(frozen=True)
class RewardCode:
    rewards: list[Reward]
    files: dict[str, bytes]

    @classmethod
    def read(cls, rewards: list[Reward]) -> "RewardCode":
        files = {}
        for reward in rewards:
            if reward.name in BUILT_IN:
                continue
            file = _file_of(reward)
            if not file.endswith(".py"):
                raise BadInput(
                    f"`{reward.name}` is no reward. Use {', '.join(BUILT_IN)} or file.py:function."
                    + suggestion(reward.name, BUILT_IN)
                )
            try:
                files[file] = Path(file).read_bytes()
            except OSError as error:
                raise BadInput(f"The reward file {file} cannot be read: {error.strerror}.") from None
        return cls(rewards, files)

    @property
    def fingerprint(self) -> str:
        described = [(r.label, r.weight, r.args, self.files.get(_file_of(r))) for r in self.rewards]
        return hashlib.sha256(repr(described).encode()).hexdigest()[:16]

    def functions(self) -> list[Callable[..., Any]]:
        """Runs the files, and returns each reward's function."""
        modules = {file: _run_file(file, code, index) for index, (file, code) in enumerate(self.files.items())}
        return [BUILT_IN.get(r.name) or _function_in(modules[_file_of(r)], r.label) for r in self.rewards]


def _file_of(reward: Reward) -> str:
    return reward.name.rpartition(":")[0]


def _run_file(file: str, code: bytes, index: int) -> types.ModuleType:
    # Not under the file's own name, which may well be `math` or `tasks`.
    module = sys.modules[f"user_rewards_{index}"] = types.ModuleType(f"user_rewards_{index}")
    module.__file__ = file
    sys.path.append(str(Path(file).parent))
    try:
        exec(compile(code, file, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f", line {lines[-1]}" if lines else ""
        raise BadInput(f"{file}{place} cannot be imported: {type(error).__name__}: {error}") from None
    return module


def _function_in(module: types.ModuleType, name: str) -> Callable[..., Any]:
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise BadInput(f"{module.__file__} has no function `{name}`.{suggestion(name, functions)}")
    function: Callable[..., Any] = functions[name]
    return function
