"""From a step's file in the journal to what the viewer loads: its texts and scores, and apart from those its tokens."""

import base64
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from checkpoints.journal.group_files import opened_parquet, stamp_in
from checkpoints.report.samples import SetView
from grpo.algorithm.rollouts import Score
from grpo.rewards.explaining import explained
from grpo.rewards.reasoning import split_reply

_TOKEN_COLUMNS = {"completion_ids": "<i4", "logprobs": "<f4", "loss_mask": "u1"}
_UNSCORED = {"reasons": ["This has not been scored yet."]}
_TEXT_COLUMNS = (
    *("step", "round", "slot", "set", "problem", "prompt", "answer", "completion"),
    *("reward", "truncated", "episode", "begins_in_reasoning"),
)


def shards_of(file: Path, views: dict[str | None, SetView]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The groups, and the tokens of all their completions in a row."""
    with opened_parquet(file) as opened:
        wanted = [
            n for n in opened.schema_arrow.names if n in (*_TEXT_COLUMNS, *_TOKEN_COLUMNS) or n.startswith("reward/")
        ]
        table, scored = opened.read(wanted), stamp_in(opened, file).scored
    tokens = {name: _flat(table[name]).astype(kind) for name, kind in _TOKEN_COLUMNS.items()}
    ends = np.cumsum(pc.list_value_length(table["completion_ids"]).to_numpy())
    sampled = np.diff(np.r_[0, np.r_[0, tokens["loss_mask"].cumsum()][ends]]).astype(int).tolist()
    rows = table.drop_columns([*_TOKEN_COLUMNS]).to_pylist()
    for row, start, end, count in zip(rows, [0, *ends.tolist()], ends.tolist(), sampled, strict=False):
        row |= {"span": [start, end], "length": count}
    return [*_groups(rows, views, scored)], {
        name: base64.b64encode(values.tobytes()).decode() for name, values in tokens.items()
    }


def _flat(column: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.list_flatten(column).to_numpy())


def _groups(rows: list[dict[str, Any]], views: dict[str | None, SetView], scored: int) -> Iterator[dict[str, Any]]:
    for at, (_, members) in enumerate(groupby(rows, lambda row: (row["step"], row["round"], row["slot"]))):
        first, *_ = own = list(members)
        view = views[first.get("set")]
        yield {
            **{key: first.get(key) for key in ("set", "problem", "prompt", "answer")},
            "system": view.system_prompt_of(first["prompt"]),
            "completions": [
                _completion(row, view) | (_UNSCORED if at >= scored and row["reward"] is None else {}) for row in own
            ],
        }


def _completion(row: dict[str, Any], view: SetView) -> dict[str, Any]:
    episode = json.loads(row["episode"]) if row.get("episode") else None
    parts = {key.removeprefix("reward/"): value for key, value in row.items() if key.startswith("reward/")}
    messages = episode["messages"] if episode else [{"role": "assistant", "content": row["completion"]}]
    ending = episode["ending"] if episode else "tokens" if row["truncated"] else "answered"
    failure = [f"The episode was lost: {episode['loss']}"] if episode and episode["loss"] else []
    return {
        **{key: row[key] for key in ("reward", "span", "length")},
        "ending": ending,
        "reasons": [*explained(Score(row["reward"], parts), view.weights), *failure],
        "turns": [_turn(message, bool(row.get("begins_in_reasoning"))) for message in messages],
    }


def _turn(message: dict[str, Any], begins_in_reasoning: bool) -> dict[str, Any]:
    text, reasoning = str(message.get("content") or ""), str(message.get("reasoning_content") or "")
    if message["role"] == "assistant" and not reasoning:
        reply = split_reply(text, begins_in_reasoning)
        reasoning, text = (reply.reasoning, reply.final) if reply.reasoning else ("", text)
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    written = [f"{call.get('name')}({json.dumps(call.get('arguments'), ensure_ascii=False)})" for call in calls]
    turn = {
        "role": message["role"],
        "text": text,
        "name": message.get("name"),
        "reasoning": reasoning,
        "calls": written,
    }
    return {key: value for key, value in turn.items() if value}
