"""Gives each function in a recipe a name that another process can load it by."""

import hashlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

from grpoflow.rewards import recipe_entry
from grpoflow.standalone import is_importable, is_installed, standalone_source

_SINGLE_FUNCTIONS = ("environment", "environment.name", "agent", "agent.name", "algorithm.advantage", "algorithm.loss")
FOLDER = "{functions}"
"""Stands for the folder that the flow's process puts the files in."""


class FunctionFiles:
    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        """By file name, for the functions that have no module of their own, as in a script or a notebook."""

    def named(self, key: str, value: Any) -> Any:
        """A setting's value, with names in place of the functions in it."""
        if key in ("data", "algorithm") and isinstance(value, Mapping):
            return {name: self.named(f"{key}.{name}", own) for name, own in value.items()}
        if key in ("data.train", "data.eval") and isinstance(value, list | tuple):
            return [{k: self.named(k, v) for k, v in one.items()} if isinstance(one, Mapping) else one for one in value]
        if key in ("rewards", "tools") and isinstance(value, list | tuple):
            return [*map(self._entry, value)]
        if key in ("rewards", "tools") and (callable(value) or isinstance(value, Mapping)):
            return [self._entry(value)]
        return self._entry(value) if key in _SINGLE_FUNCTIONS else value

    def _entry(self, entry: Any) -> Any:
        if isinstance(entry, Mapping) and callable(entry.get("name")):
            named = self._entry(entry["name"])
            return {**entry, **named} if isinstance(named, dict) else {**entry, "name": named}
        return recipe_entry(entry) or self._name(entry) if callable(entry) else entry

    def _name(self, function: Callable[..., Any]) -> str:
        if is_importable(function):
            module = sys.modules[function.__module__]
            by_file = not (is_installed(module) or module.__package__)
            return f"{module.__file__ if by_file else module.__name__}:{function.__name__}"
        name, source = standalone_source(function)
        file = f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:12]}.py"
        self.sources[file] = source
        return f"{FOLDER}/{file}:{name}"
