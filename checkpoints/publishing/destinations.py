"""Where a model can go: a folder, or a repository on the Hub."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from checkpoints.files import record_file, remove_abandoned_scratch, whole_folder
from checkpoints.publishing.ownership import Claim
from checkpoints.publishing.receipt import RECEIPT, read_receipt
from checkpoints.run_folder import Publication
from grpo.errors import BadInput, some_of
from grpo.planning.memory import GB


class Destination(Protocol):
    def require_ready(self) -> None:
        """Raises `BadInput` if a delivery would be refused."""

    def lack_of_space(self, size: int) -> str | None:
        """Says so, with the remedy, if a delivery of `size` bytes would fill the disk."""

    def deliver(self, export: Callable[[Path], None], step: int | None) -> Publication:
        """Has `export` fill a scratch folder. If it raises, the destination is untouched."""


def destination(to: str, claim: Claim, *, private: bool) -> Destination:
    if to.startswith("hf://"):
        from checkpoints.publishing.hub import HubRepository

        return HubRepository(to, claim, private)
    if "://" in to or to.startswith("builtin:"):
        raise BadInput(f"{to} is no destination. Give a folder, or hf://OWNER/NAME.")
    return Folder(Path(to).resolve(), claim)


def lack_of_space(folder: Path, size: int) -> str | None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size <= free:
        return None
    return f"There is not enough disk space: the model takes {size / GB:.3g} GB, and {existing} has {free / GB:.3g} GB."


class Folder:
    def __init__(self, path: Path, claim: Claim) -> None:
        self._path, self._claim = path, claim

    def require_ready(self) -> None:
        path = self._path
        if path.exists() and not path.is_dir():
            raise BadInput(f"The destination {path} is a file.")
        parent = next(folder for folder in path.parents if folder.exists()) if path.parents else path
        if path.is_mount() or not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
            raise BadInput(f"The destination {path} cannot be put in place: it needs a writable folder around it.")
        if foreign := self._foreign_files():
            raise BadInput(
                f"The destination {path} holds files that are not as grpoflow published them: {some_of(foreign)}. "
                "Move them, or choose another folder."
            )
        if receipt := read_receipt(path):
            self._claim.require_own(str(path), receipt)

    def lack_of_space(self, size: int) -> str | None:
        """An earlier model there frees nothing, as it stays until the new one is whole."""
        remove_abandoned_scratch(self._path)
        lack = lack_of_space(self._path.parent, size)
        return lack and f"{lack} Free some, or choose another destination than {self._path}."

    def deliver(self, export: Callable[[Path], None], step: int | None) -> Publication:
        self.require_ready()
        with whole_folder(self._path) as scratch:
            export(scratch)
            self.require_ready()
        return Publication(step=step, to=str(self._path), url=self._path.as_uri())

    def _foreign_files(self) -> list[str]:
        leaves = (path for path in self._path.rglob("*") if path.is_symlink() or not any(path.glob("*")))
        present = {str(path.relative_to(self._path)): path for path in leaves}
        receipt = read_receipt(self._path)
        if receipt is None:
            return list(present)
        del present[RECEIPT]
        # A card or config that someone edited is their work. Weights that differ are only damage.
        return [
            name
            for name, file in present.items()
            if name not in receipt.files or (file.suffix != ".safetensors" and record_file(file) != receipt.files[name])
        ]
