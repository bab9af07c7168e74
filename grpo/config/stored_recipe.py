"""Adjusts the paths in a run folder's recipe.yaml after the folder was moved or copied."""

# ruff: noqa: PTH110, PTH120, PTH208 (the paths are a recipe's texts, and Path raises on some of those)

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_INPUTS = (
    "model.name",
    "model.base",
    "teacher.name",
    "data.train",
    "data.eval",
    "branch_from",
    "cluster.py_executable",
)
_CODE = ("rewards", "tools", "environment", "agent")
_METHOD = ("algorithm.advantage", "algorithm.loss")


def run_around(file: Path) -> dict[str, Any] | None:
    """The content of the run.json beside a recipe file."""
    try:
        record = json.loads(file.with_name("run.json").read_bytes())
        return record if isinstance(record["recipe"]["output"], str) else None
    except (OSError, ValueError, KeyError, TypeError):  # Opening the run folder says what is wrong with it.
        return None


def at_its_place(tree: dict[str, Any], file: Path) -> dict[str, Any]:
    """If the recipe lies in its own run folder, points `output` at where that folder is now."""
    record, old = run_around(file), tree.get("output", "")
    if record is None or old not in (record["recipe"]["output"], *record.get("former_folders", ())):
        return tree
    publish = tree["publish"] if isinstance(tree.get("publish"), dict) else {}
    if record.get("format") == 1 and publish.get("dtype") == "source":  # Format 1 stored this default.
        del publish["dtype"]
    return Move(old, file.parent).recipe(tree)


@dataclass(frozen=True)
class Move:
    """The move of a run folder from `old` to `new`. Nearby files may have been moved or copied with it."""

    old: str
    new: Path

    def recipe(self, tree: dict[str, Any]) -> dict[str, Any]:
        """Values of the wrong type are left for validation to name."""
        changes = dict.fromkeys(_INPUTS, self.input) | dict.fromkeys((*_CODE, *_METHOD), self._code)
        for dotted, change in (changes | {"publish.to": self.output, "track.mlflow.uri": self._uri}).items():
            *sections, key = dotted.split(".")
            holder: Any = tree
            for section in sections:
                holder = holder.get(section) if isinstance(holder, dict) else None
            if isinstance(holder, dict) and holder.get(key) and (isinstance(holder[key], str) or change == self._code):
                holder[key] = change(holder[key])
            elif isinstance(holder, dict) and sections == ["data"] and isinstance(holder.get(key), list):
                holder[key] = [*map(self._set, holder[key])]
        return tree | {"output": str(self.new)}

    def input(self, path: str) -> str:
        moved = self._moved(path)
        return moved if os.path.exists(moved.partition("*")[0].rpartition("/")[0] if "*" in moved else moved) else path

    def output(self, path: str) -> str:
        """Like `input`, for a path that need not exist yet."""
        moved = self._moved(path)
        has_left = not os.path.exists(os.path.dirname(path)) and os.path.exists(os.path.dirname(moved))
        return moved if has_left or os.path.exists(moved) else path

    def workdir(self, path: str) -> str:
        """The moved working directory must list all the old one's entries, since the path nearly always exists."""
        before, now = (
            {name for name in os.listdir(folder) if name[0] not in "._"} if os.access(folder, os.R_OK) else set()
            for folder in (path, self._moved(path))
        )
        return self._moved(path) if now and now >= before else path

    def _moved(self, path: str) -> str:
        return os.path.normpath(self.new / os.path.relpath(path, self.old)) if path.startswith("/") else path

    def _set(self, entry: Any) -> Any:
        if not (isinstance(entry, dict) and isinstance(entry.get("source"), str)):
            return entry
        return (
            entry | {"source": self.input(entry["source"])} | {k: self._code(entry[k]) for k in _CODE if entry.get(k)}
        )

    def _code(self, entry: Any) -> Any:
        if isinstance(entry, list):
            return [*map(self._code, entry)]
        if isinstance(entry, dict):
            return entry | {"name": self._code(entry.get("name"))}
        path, _, function = entry.rpartition(":") if isinstance(entry, str) else ("", "", "")
        return f"{self.input(path)}:{function}" if path.endswith(".py") else entry

    def _uri(self, uri: str) -> str:
        return re.sub(r"^(sqlite:///|file://)(/[^?%]*)(?=\?|$)", lambda found: found[1] + self.output(found[2]), uri)
