"""Parquet files of groups: the commits that engines write, and the file of a whole step that is made from them.

Each group is a row group of its own, so that a worker reads only its share.
"""

import errno
import json
import uuid
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate, groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from checkpoints.files import record_file, sync, writing_to
from checkpoints.journal.columns import EXTRACTED, OPTIONAL, optional_columns, to_group, to_table
from checkpoints.journal.entry import Entry, Location, Stamp, StoredGroup, stored_in
from checkpoints.versions import require_known_format
from grpo.algorithm.metrics import part_labels
from grpo.algorithm.rollouts import Group, GroupId, Score
from grpo.algorithm.summaries import summary_of
from grpo.errors import Damaged

_STAMP_KEY = b"grpoflow"


def write_commit(journal: Path, file: str, groups: Sequence[Group], stamp: Stamp) -> list[StoredGroup]:
    """It counts only once the flow has recorded what this returns, so it needs no scratch name."""
    _write(journal / file, groups, {name for group in groups for name in optional_columns(group)}, (), stamp)
    return stored_in(file, record_file(journal / file).sha256, map(summary_of, groups))


def new_file_name(writer: str) -> str:
    return f"{writer}-{uuid.uuid4().hex[:8]}.parquet"


def new_commit(folder: Path, writer: str, groups: Sequence[Group], stamp: Stamp) -> list[StoredGroup]:
    """In a folder of the journal's. Without groups, nothing is written."""
    return write_commit(folder.parent, f"{folder.name}/{new_file_name(writer)}", groups, stamp) if groups else []


def compact(
    journal: Path, file: str, groups: Sequence[tuple[Location, list[Score]]], labels: Sequence[str], stamp: Stamp
) -> None:
    """Writes those groups, with those scores, to one file. It holds one of them in memory at a time."""
    reader, columns = GroupReader(journal), set()
    for source in {location.file for location, _ in groups}:
        with opened_parquet(journal / source) as opened:
            columns |= set(opened.schema_arrow.names)
    columns |= {EXTRACTED} if any(score.answer is not None for _, scores in groups for score in scores) else set()
    scored = (reader.read(location).with_scores(scores) for location, scores in groups)
    _write(journal / file, scored, columns & set(OPTIONAL), labels, stamp)


def compaction_of(entry: Entry) -> tuple[list[tuple[Location, list[Score]]], list[str], Stamp]:
    """The arguments `groups`, `labels` and `stamp` of `compact`."""
    groups = [(location, [c.score for c in summary.completions]) for summary, location in entry.groups]
    return groups, part_labels(entry.summaries), entry.stamp


def read_entry(journal: Path, file: str, sha256: str | None = None) -> Entry:
    """Reads all of the file, and so finds any damage."""
    reader, groups, row = GroupReader(journal), [], 0
    with opened_parquet(journal / file) as opened:
        stamp, ids = stamp_in(opened, journal / file), opened.read(GroupId._fields, use_threads=False).to_pylist()
    for _, members in groupby(ids):
        location = Location(file, sha256, row, len(list(members)))
        groups.append(StoredGroup(summary_of(reader.read(location)), location))
        row += location.rows
    return Entry(groups, stamp)


class GroupReader:
    """Raises `Damaged` for a file that is gone or not as it was written."""

    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._footers: dict[str, tuple[pq.FileMetaData, list[int], int]] = {}
        # In format 1, a file is a single row group.
        self._latest: tuple[tuple[str, int], pa.Table] | None = None

    def read(self, location: Location) -> Group:
        path = self._journal / location.file
        footer, starts, version = self._footer(location)
        at = bisect_right(starts, location.row) - 1
        with opened_parquet(path, footer) as opened:
            if self._latest is None or self._latest[0] != (location.file, at):
                self._latest = (location.file, at), opened.read_row_group(at, use_threads=False)
            return to_group(self._latest[1].slice(location.row - starts[at], location.rows), version)

    def _footer(self, location: Location) -> tuple[pq.FileMetaData, list[int], int]:
        if location.file not in self._footers:
            path = self._journal / location.file
            with opened_parquet(path) as opened:
                if location.sha256 and record_file(path).sha256 != location.sha256:
                    raise Damaged(f"{path} is damaged: its SHA-256 is not the recorded one.")
                sizes = (opened.metadata.row_group(at).num_rows for at in range(opened.num_row_groups))
                starts = [*accumulate(sizes, initial=0)]
                self._footers[location.file] = opened.metadata, starts, stamp_in(opened, path).version
        return self._footers[location.file]


def _write(
    path: Path, groups: Iterable[Group], optional: Collection[str], labels: Collection[str], stamp: Stamp
) -> None:
    metadata, writer = {_STAMP_KEY: json.dumps(stamp.stored())}, None
    with writing_to(path):
        with ExitStack() as opened:
            stream = opened.enter_context(path.open("wb"))
            for table in (to_table(group, optional, labels) for group in groups):
                writer = writer or opened.enter_context(
                    pq.ParquetWriter(stream, table.schema.with_metadata(metadata), write_page_checksum=True)
                )
                writer.write_table(table, row_group_size=len(table))
        sync(path)


def stamp_in(opened: pq.ParquetFile, path: Path) -> Stamp:
    stored = json.loads(opened.schema_arrow.metadata[_STAMP_KEY])
    require_known_format(stored["format"], path)
    return Stamp.of_stored(stored)


@contextmanager
def opened_parquet(path: Path, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    try:
        with path.open("rb") as stream:
            yield pq.ParquetFile(stream, metadata=footer, page_checksum_verification=True)
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError, IndexError) as error:
        if getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EINVAL):  # The storage may soon answer.
            raise
        raise Damaged(f"{path} is damaged: {error}") from None
