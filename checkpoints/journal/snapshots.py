"""Parquet files of unfinished groups. An engine writes one at each refit, and once a minute."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from checkpoints.files import sync, writing_to
from checkpoints.journal.columns import as_npy, from_npy
from checkpoints.journal.group_files import opened_parquet
from grpo.algorithm.rollouts import GroupId
from grpo.turns.exchange import Answer
from grpo.turns.unfinished import EpisodeLog, Tokens, UnfinishedGroup

_TOKENS = pa.struct([(name, pa.list_(pa.from_numpy_dtype(empty.dtype))) for name, empty in Tokens()._asdict().items()])
_EPISODE = pa.struct(
    [
        ("replies", pa.list_(_TOKENS)),
        ("begun", _TOKENS),
        ("answers", pa.large_string()),
        ("is_closed", pa.bool_()),
        ("experts", pa.large_binary()),
    ]
)
_SCHEMA = pa.schema(
    [("opening", pa.large_string()), ("episodes", pa.list_(_EPISODE)), ("prompt_experts", pa.large_binary())]
)


class Snapshot(NamedTuple):
    """Where a group is stored."""

    id: GroupId
    file: str
    row: int
    oldest_version: int
    engine: int = 0
    """The index of the one that had it last."""


def write_snapshots(file: Path, groups: Sequence[UnfinishedGroup]) -> list[Snapshot]:
    """Each group must have a sampled token. The file counts only once the flow has recorded what this returns."""
    with writing_to(file):
        with file.open("wb") as stream, pq.ParquetWriter(stream, _SCHEMA, write_page_checksum=True) as writer:
            for group in groups:
                episodes = [*map(_stored, group.episodes)]
                row = {"opening": group.opening, "episodes": episodes, "prompt_experts": as_npy(group.prompt_experts)}
                writer.write_table(pa.Table.from_pylist([row], _SCHEMA))
        sync(file)
    return [Snapshot(group.id, file.name, at, group.oldest_version or 0) for at, group in enumerate(groups)]


def read_snapshot(folder: Path, snapshot: Snapshot) -> UnfinishedGroup:
    """Raises `Damaged`."""
    with opened_parquet(folder / snapshot.file) as opened:
        (row,) = opened.read_row_group(snapshot.row, use_threads=False).to_pylist()
        episodes = [*map(_episode, row["episodes"])]
        return UnfinishedGroup(snapshot.id, row["opening"], episodes, from_npy(row["prompt_experts"]))


def _stored(log: EpisodeLog) -> dict[str, Any]:
    return {
        "replies": [reply._asdict() for reply in log.replies],
        "begun": log.begun._asdict(),
        "answers": json.dumps([answer and asdict(answer) for answer in (log.opening, *log.answers)]),
        "is_closed": log.is_closed,
        "experts": as_npy(log.experts),
    }


def _episode(stored: dict[str, Any]) -> EpisodeLog:
    opening, *answers = json.loads(stored["answers"])
    return EpisodeLog(
        opening and Answer(**opening),
        [*map(_tokens, stored["replies"])],
        [Answer(**answer) for answer in answers],
        _tokens(stored["begun"]),
        stored["is_closed"],
        from_npy(stored["experts"]),
    )


def _tokens(stored: dict[str, list[float]]) -> Tokens:
    return Tokens(*(np.array(stored[name], empty.dtype) for name, empty in Tokens()._asdict().items()))
