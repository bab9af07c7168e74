"""The journal's folder for partial rollouts: the groups that have begun, and belong to no step yet."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from checkpoints.files import remove_folder, write_whole, writing_to
from checkpoints.journal.entry import Stamp
from checkpoints.journal.snapshots import Snapshot, read_snapshot
from checkpoints.versions import require_known_format
from grpo.algorithm.rollouts import GroupId
from grpo.errors import Damaged


class Placed(NamedTuple):
    """A commit, and the step whose ledger is to have it."""

    step: int
    group: GroupId
    file: str
    sha256: str | None


@dataclass
class Index:
    stamp: Stamp
    snapshots: dict[GroupId, Snapshot] = field(default_factory=dict)
    placed: Sequence[Placed] = ()
    """Commits that count together with the snapshots. A kill may have come before their ledgers got them."""


class Backlog:
    def __init__(self, journal: Path) -> None:
        self.folder = journal / "unfinished"
        self._file = self.folder / "index.json"

    def read(self) -> Index | None:
        """Raises `Damaged`."""
        if not self._file.exists():
            return None
        try:
            stored = json.loads(self._file.read_bytes())
            require_known_format(stored["stamp"]["format"], self._file)
            snapshots = [Snapshot(GroupId(*id), *rest) for id, *rest in stored["snapshots"]]
            placed = [Placed(step, GroupId(*id), *rest) for step, id, *rest in stored["placed"]]
            return Index(Stamp.of_stored(stored["stamp"]), {one.id: one for one in snapshots}, placed)
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self._file} is damaged: {error!r}") from None

    def verify(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            read_snapshot(self.folder, snapshot)

    def write(self, index: Index) -> None:
        """Then deletes the files that only the index before it needed."""
        earlier, snapshots = self.read(), list(index.snapshots.values())
        write_whole(
            self._file, json.dumps({"stamp": index.stamp.stored(), "snapshots": snapshots, "placed": index.placed})
        )
        self._delete(_files_of(earlier) - _files_of(index))

    def sweep(self) -> None:
        """Deletes what engines have written that was never recorded. None may be at work."""
        self._delete({file.name for file in self.folder.glob("*.parquet")} - _files_of(self.read()))

    def remove(self) -> None:
        if self.folder.exists():
            with writing_to(self.folder):
                remove_folder(self.folder)

    def _delete(self, names: Collection[str]) -> None:
        with writing_to(self.folder):
            for name in names:
                (self.folder / Path(name).name).unlink(missing_ok=True)


def _files_of(index: Index | None) -> set[str]:
    return {snapshot.file for snapshot in index.snapshots.values()} if index else set()
