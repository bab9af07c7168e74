"""The journal: each step's completions and rewards as one Parquet file, so that none is paid for twice."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from checkpoints.files import whole_file
from checkpoints.versions import FORMAT, require_known_format
from grpo.algorithm.metrics import part_labels
from grpo.algorithm.rollouts import Completion, Episode, Group, GroupId, Score
from grpo.errors import Damaged

_STAMP_KEY = b"grpoflow"
_PART = "reward/"


@dataclass(frozen=True)
class Stamp:
    version: int
    """Of the policy that sampled the entry."""
    settings: str
    """`Plan.fingerprint` at the time."""
    rewards: str | None = None
    """The fingerprint of the reward code. None until a round is scored."""
    scored: int = 0
    """How many of the groups it has scored. Dynamic sampling adds others after them."""
    seconds: dict[str, float] = field(default_factory=dict)
    world: str | None = None
    """The fingerprint of the tools' and the environment's code."""

    def having_spent(self, stage: str, seconds: float) -> "Stamp":
        return replace(self, seconds=self.seconds | {stage: self.seconds.get(stage, 0) + seconds})


@dataclass(frozen=True)
class Entry:
    groups: list[Group]
    stamp: Stamp


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._latest: tuple[tuple[object, ...], Entry] | None = None

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}.parquet"

    def steps(self) -> list[int]:
        return sorted(int(file.stem[5:]) for file in self.folder.glob(f"step-{'[0-9]' * 6}.parquet"))

    def write(self, step: int, entry: Entry) -> None:
        stamp = json.dumps({"format": FORMAT} | asdict(entry.stamp))
        table = _to_table(entry.groups).replace_schema_metadata({_STAMP_KEY: stamp})
        with whole_file(self.path(step)) as scratch, scratch.open("wb") as stream:
            pq.write_table(table, stream, write_page_checksum=True)
        self._latest = _identity(self.path(step)), entry

    def read(self, step: int) -> Entry | None:
        path = self.path(step)
        if not path.exists():
            return None
        if self._latest and self._latest[0] == _identity(path):  # Each stage of a step asks for it.
            return self._latest[1]
        # Read apart from parsing, so that a hiccup of the storage is not taken for damage.
        content = pa.BufferReader(path.read_bytes())
        try:
            table = pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)
            stamp = json.loads(table.schema.metadata[_STAMP_KEY])
            require_known_format(stamp.pop("format"), path)
            return Entry(_to_groups(table), Stamp(**stamp))
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
            raise Damaged(f"{path} is damaged: {error}") from None


def _identity(path: Path) -> tuple[object, ...]:
    status = path.stat()
    return path, status.st_ino, status.st_size, status.st_ctime_ns


def _to_table(groups: list[Group]) -> pa.Table:
    owners = [group for group in groups for _ in group.completions]
    completions = [completion for group in groups for completion in group.completions]
    columns = {
        "step": pa.array([group.id.step for group in owners], pa.int32()),
        "round": pa.array([group.id.round for group in owners], pa.int32()),
        "slot": pa.array([group.id.slot for group in owners], pa.int32()),
        "problem": pa.array([group.problem_index for group in owners], pa.int64()),
        "prompt": pa.array([group.prompt for group in owners], pa.large_string()),
        "answer": pa.array([group.answer for group in owners], pa.large_string()),
        "completion": pa.array([c.text for c in completions], pa.large_string()),
        "reward": pa.array([c.score.total for c in completions], pa.float64()),
        "truncated": pa.array([c.truncated for c in completions], pa.bool_()),
        "prompt_ids": pa.array([group.prompt_ids for group in owners], pa.list_(pa.int32())),
        "completion_ids": pa.array([c.ids for c in completions], pa.list_(pa.int32())),
        "logprobs": pa.array([c.logprobs for c in completions], pa.list_(pa.float32())),
        "loss_mask": pa.array([c.loss_mask for c in completions], pa.list_(pa.bool_())),
    }
    if any(group.images for group in groups):  # In a group's first row only.
        images = [list(group.images) if not at else None for group in groups for at in range(len(group.completions))]
        columns["images"] = pa.array(images, pa.large_list(pa.large_binary()))
    if any(c.episode for c in completions):
        columns["episode"] = pa.array(
            [c.episode and json.dumps(_stored(c.episode)) for c in completions], pa.large_string()
        )
    if any(c.begins_in_reasoning for c in completions):
        columns["begins_in_reasoning"] = pa.array([c.begins_in_reasoning for c in completions], pa.bool_())
    for label in part_labels(groups):
        columns[_PART + label] = pa.array([c.score.parts.get(label) for c in completions], pa.float64())
    return pa.table(columns)


def _stored(episode: Episode) -> dict[str, object]:
    return {"loss" if key == "failure" else key: value for key, value in vars(episode).items()}


def _episode(stored: dict[str, Any]) -> Episode:
    return Episode(failure=stored.pop("loss"), **stored)


def _to_groups(table: pa.Table) -> list[Group]:
    def array(column: str, row: int) -> np.ndarray:
        return np.array(table[column][row].values.to_numpy(zero_copy_only=False))

    def completion(row: int) -> Completion:
        plain = rows[row]
        parts = {key.removeprefix(_PART): value for key, value in plain.items() if key.startswith(_PART)}
        return Completion(
            ids=array("completion_ids", row),
            logprobs=array("logprobs", row),
            loss_mask=array("loss_mask", row),
            text=plain["completion"],
            truncated=plain["truncated"],
            score=Score(plain["reward"], parts),
            episode=_episode(json.loads(plain["episode"])) if plain.get("episode") else None,
            begins_in_reasoning=plain.get("begins_in_reasoning", False),
        )

    rows = table.drop_columns(["prompt_ids", "completion_ids", "logprobs", "loss_mask"]).to_pylist()
    groups = []
    for group_id, members in groupby(range(len(rows)), lambda at: GroupId(*(rows[at][key] for key in GroupId._fields))):
        first, *others = members
        completions = tuple(map(completion, (first, *others)))
        row = rows[first]
        prompt, images = (row["prompt"], array("prompt_ids", first)), tuple(row.get("images") or ())
        groups.append(Group(group_id, row["problem"], *prompt, completions, row["answer"], images=images))
    return groups
