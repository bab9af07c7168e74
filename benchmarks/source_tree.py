"""Runs grpoflow from this tree, whether or not it is installed."""

import os
from importlib import metadata
from pathlib import Path

from gpu.processes.variables import python_module

TREE = Path(__file__).parents[1]
COMMAND = python_module("flows")


def path_variable() -> dict[str, str]:
    """With it, a process in any folder finds the tree, and whatever else this one has on PYTHONPATH."""
    entries = [str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if not any(metadata.distributions(name="grpoflow")):
        entries.insert(0, str(TREE))
    return {"PYTHONPATH": os.pathsep.join(dict.fromkeys(entries))} if entries else {}
