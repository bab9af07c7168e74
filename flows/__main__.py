"""`python -P -m flows` is the `grpoflow` command, for a source tree that is on the path and not installed."""

import os
import sys
from pathlib import Path

from flows.cli import program


def _pass_on_path() -> None:
    """The processes that a command starts work in other folders, and leave those off their path."""
    entries = [str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if not sys.flags.safe_path and Path(__file__).resolve().parents[1] == Path.cwd():
        entries.insert(0, str(Path.cwd()))
    if entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(entries))


if __name__ == "__main__":
    _pass_on_path()
    program()
