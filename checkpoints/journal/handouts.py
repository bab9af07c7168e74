"""Files through which the flow hands prompts and rows to workers, so that a call carries only a position in one."""

import pickle
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from checkpoints.files import writing_to


def write_handouts(file: Path, items: Iterable[object]) -> list[int]:
    """Appends them, and returns each one's position."""
    positions = []
    with writing_to(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            for item in items:
                positions.append(stream.tell())
                pickle.dump(item, stream)
    return positions


def read_handout(file: Path, position: int) -> Any:
    with file.open("rb") as stream:
        stream.seek(position)
        return pickle.load(stream)


def new_handouts(folder: Path, kind: str) -> Path:
    """A name that no node has in its cache of the folder. Earlier files of the kind are deleted."""
    for earlier in folder.glob(f"{kind}-*.pickle"):
        earlier.unlink()
    return folder / f"{kind}-{uuid.uuid4().hex[:8]}.pickle"
