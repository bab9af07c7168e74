"""Notices a change to the base model's files while a run is open. Workers read them at every start and save."""

from contextlib import suppress
from pathlib import Path

from checkpoints.base_model import SourceModel, fingerprint_of
from checkpoints.model_files import ADAPTER_CONFIG, companion_files
from grpo.errors import Damaged, some_of


class ModelWatch:
    def __init__(self, model: SourceModel, role: str = "base model") -> None:
        self._role = role
        self._folder, self._files = model.folder, _files_in(model.folder)
        # The run has compared only the model as it was some seconds ago, before it was examined.
        if str(model.folder) == model.name and not _has_fingerprint(model.folder, model.fingerprint):
            raise Damaged(f"The {role} in {model.folder} has changed while the run started. Start it again.")

    def require_unchanged(self) -> None:
        now, then = _files_in(self._folder), self._files
        changes = {
            "deleted": then.keys() - now.keys(),
            "changed": {name for name in then.keys() & now.keys() if then[name] != now[name]},
            "added": now.keys() - then.keys(),
        }
        if found := [f"{how}: {some_of(names)}" for how, names in changes.items() if names]:
            raise Damaged(
                f"The {self._role} in {self._folder} is not as it was when the run started ({'; '.join(found)}). "
                "Nothing made from it since was kept. Put it back, and the same command goes on."
            )


def _has_fingerprint(folder: Path, fingerprint: str) -> bool:
    with suppress(FileNotFoundError, Damaged):
        return fingerprint_of(folder) == fingerprint
    return False


def _files_in(folder: Path) -> dict[str, tuple[int, int]]:
    """The size and the time of change of each file that loading can read."""
    found = {}
    for file in (*companion_files(folder).values(), *folder.glob("*.safetensors*"), folder / ADAPTER_CONFIG):
        with suppress(FileNotFoundError):
            found[str(file.relative_to(folder))] = (status := file.stat()).st_size, status.st_mtime_ns
    return found
