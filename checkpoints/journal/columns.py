"""Between a group and its rows in a table, one for each completion."""

import io
import json
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from grpo.algorithm.rollouts import TOKEN_ARRAYS, Completion, Episode, Group, GroupId, Score

_PART = "reward/"
_OPTIONAL_ARRAYS = {"parents": pa.int32(), "teacher_logprobs": pa.float32()}
EXTRACTED = "extracted"
OPTIONAL = ("images", "experts", "parents", "teacher_logprobs", "episode", "begins_in_reasoning", EXTRACTED)
"""Columns that a file has only if one of its groups needs them."""


def optional_columns(group: Group) -> set[str]:
    completions = group.completions
    needed = {name: any(getattr(c, name) for c in completions) for name in ("episode", "begins_in_reasoning")}
    needed |= {name: any(getattr(c, name) is not None for c in completions) for name in _OPTIONAL_ARRAYS}
    needed |= {"images": bool(group.images), "experts": group.prompt_experts is not None}
    needed[EXTRACTED] = any(c.score.answer is not None for c in completions)
    return {name for name, is_needed in needed.items() if is_needed}


def to_table(group: Group, optional: Collection[str], labels: Collection[str]) -> pa.Table:
    """`labels` are those of the scores that get a column."""
    completions, count = group.completions, len(group.completions)
    columns = {
        **{key: pa.array([value] * count, pa.int32()) for key, value in group.id._asdict().items()},
        "set": pa.array([group.set] * count, pa.string()),
        "problem": pa.array([group.problem_index] * count, pa.int64()),
        "prompt": pa.array([group.prompt] * count, pa.large_string()),
        "answer": pa.array([group.answer] * count, pa.large_string()),
        "completion": pa.array([c.text for c in completions], pa.large_string()),
        "reward": pa.array([c.score.total for c in completions], pa.float64()),
        "truncated": pa.array([c.truncated for c in completions], pa.bool_()),
        "prompt_ids": pa.array([group.prompt_ids] * count, pa.list_(pa.int32())),
        "completion_ids": pa.array([c.ids for c in completions], pa.list_(pa.int32())),
    }
    for name, dtype in TOKEN_ARRAYS.items():
        columns[name] = pa.array([getattr(c, name) for c in completions], pa.list_(pa.from_numpy_dtype(dtype)))
    if "images" in optional:  # In the group's first row only.
        columns["images"] = pa.array([list(group.images), *[None] * (count - 1)], pa.large_list(pa.large_binary()))
    if "experts" in optional:
        columns["experts"] = pa.array([as_npy(c.experts) for c in completions], pa.large_binary())
        columns["prompt_experts"] = pa.array([as_npy(group.prompt_experts), *[None] * (count - 1)], pa.large_binary())
    for name in (name for name in _OPTIONAL_ARRAYS if name in optional):
        columns[name] = pa.array([getattr(c, name) for c in completions], pa.list_(_OPTIONAL_ARRAYS[name]))
    if EXTRACTED in optional:
        columns[EXTRACTED] = pa.array([c.score.answer for c in completions], pa.large_string())
    if "episode" in optional:
        columns["episode"] = pa.array([c.episode and _as_json(c.episode) for c in completions], pa.large_string())
    if "begins_in_reasoning" in optional:
        columns["begins_in_reasoning"] = pa.array([c.begins_in_reasoning for c in completions], pa.bool_())
    for label in labels:
        columns[_PART + label] = pa.array([c.score.parts.get(label) for c in completions], pa.float64())
    return pa.table(columns)


def to_group(table: pa.Table, version: int) -> Group:
    """`version` is for format 1, which has one for the whole file."""
    arrays = [name for name in ("completion_ids", *_OPTIONAL_ARRAYS, *TOKEN_ARRAYS) if name in table.column_names]
    rows = table.drop_columns(["prompt_ids", *arrays]).to_pylist()

    def array(column: str, row: int) -> np.ndarray | None:
        values = table[column][row].values
        return None if values is None else np.array(values.to_numpy(zero_copy_only=False))

    def completion(row: int) -> Completion:
        plain = rows[row]
        own: dict[str, Any] = {name: array(name, row) for name in arrays}
        ids = own.pop("completion_ids")
        parts = {key.removeprefix(_PART): value for key, value in plain.items() if key.startswith(_PART)}
        return Completion(
            ids=ids,
            text=plain["completion"],
            truncated=plain["truncated"],
            score=Score(plain["reward"], parts, plain.get(EXTRACTED)),
            episode=_episode(plain["episode"]) if plain.get("episode") else None,
            begins_in_reasoning=plain.get("begins_in_reasoning", False),
            experts=from_npy(plain.get("experts")),
            **{"versions": np.full(len(ids), version, np.int32)} | own,
        )

    first, prompt_ids = rows[0], array("prompt_ids", 0)
    assert prompt_ids is not None
    return Group(
        GroupId(*(first[key] for key in GroupId._fields)),
        first["problem"],
        first["prompt"],
        prompt_ids,
        tuple(map(completion, range(len(rows)))),
        first["answer"],
        images=tuple(first.get("images") or ()),
        prompt_experts=from_npy(first.get("prompt_experts")),
        set=first.get("set"),
    )


def as_npy(array: np.ndarray | None) -> bytes | None:
    if array is None:
        return None
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return stream.getvalue()


def from_npy(stored: bytes | None) -> np.ndarray | None:
    return None if stored is None else np.asarray(np.load(io.BytesIO(stored), allow_pickle=False))


def _as_json(episode: Episode) -> str:
    return json.dumps({"loss" if key == "failure" else key: value for key, value in vars(episode).items()})


def _episode(text: str) -> Episode:
    stored = json.loads(text)
    return Episode(failure=stored.pop("loss"), **stored)
