"""Reads the recipe.yaml in a run folder as the settings of that folder, wherever the folder now is."""

import json
import os
from pathlib import Path
from typing import Any

_PATHS = ("model.name", "data.train", "data.eval", "branch_from", "environment.name", "cluster.py_executable")


def run_around(file: Path) -> dict[str, Any] | None:
    """The content of the run.json beside a recipe file."""
    try:
        record = json.loads(file.with_name("run.json").read_bytes())
        return record if isinstance(record["recipe"]["output"], str) else None
    except (OSError, ValueError, KeyError, TypeError):  # Opening the run folder says what is wrong with it.
        return None


def at_its_place(tree: dict[str, Any], file: Path) -> dict[str, Any]:
    """A recipe that names the run around it means that folder, and never the one that it was copied from."""
    record, old = run_around(file), tree.get("output", "")
    if record is None or old not in (record["recipe"]["output"], *record.get("former_folders", ())):
        return tree
    publish = tree["publish"] if isinstance(tree.get("publish"), dict) else {}
    if record.get("format") == 1 and publish.get("dtype") == "source":  # The default then, and no choice.
        del publish["dtype"]
    if old == str(file.parent):
        return tree
    publish.pop("replace", None)  # That word was given for the original.

    def code(entry: Any) -> Any:
        if isinstance(entry, dict):
            return entry | {"name": code(entry.get("name"))}
        path, _, function = entry.rpartition(":") if isinstance(entry, str) else ("", "", "")
        return f"{followed(path, old, file.parent)}:{function}" if path.endswith(".py") else entry

    for dotted in _PATHS:
        section, _, key = dotted.rpartition(".")
        holder = tree.get(section) if section else tree
        if isinstance(holder, dict) and isinstance(value := holder.get(key), str):
            holder[key] = code(value) if section == "environment" else followed(value, old, file.parent)
    lists = {key: [*map(code, tree[key])] for key in ("rewards", "tools") if isinstance(tree.get(key), list)}
    return tree | lists | {"output": str(file.parent)}


def followed(path: str, old_folder: str, new_folder: Path) -> str:
    """A path that is gone is looked for where it would be if it had moved along with the run folder."""

    def exists(place: str) -> bool:
        return os.path.exists(place.partition("*")[0].rpartition("/")[0] if "*" in place else place)  # noqa: PTH110

    if not path.startswith("/") or exists(path):
        return path
    moved = os.path.normpath(new_folder / os.path.relpath(path, old_folder))
    return moved if exists(moved) else path
