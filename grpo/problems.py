"""A data set as problems: what the model is asked, and what the rewards get to see."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from grpo.data_files import Row, read_rows
from grpo.errors import BadInput, some_of

MAX_NESTING = 50
_PROMPT_COLUMNS = ("prompt", "question")

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Problem:
    origin: str
    """File and row, for messages."""
    columns: Row
    """The row, with `prompt` always there and `answer` as text."""

    @property
    def messages(self) -> Messages:
        prompt = self.columns["prompt"]
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    @property
    def text(self) -> str:
        prompt = self.columns["prompt"]
        return prompt if isinstance(prompt, str) else "\n".join(f"{m['role']}: {m['content']}" for m in prompt)


@dataclass(frozen=True)
class DataSet:
    problems: list[Problem]
    fingerprint: str
    """Of the rows' content, so that a file that was moved or saved again is still the same data."""


def load_data(source: str) -> DataSet:
    problems, digest = [], hashlib.sha256()
    for number, row in read_rows(source):
        origin = f"{source}, row {number}"
        try:
            problems.append(Problem(origin, _columns(row)))
            digest.update(json.dumps(row, sort_keys=True, ensure_ascii=False, default=str).encode())
        except UnicodeEncodeError:
            raise BadInput(f"{origin}: it holds half of a surrogate pair, which is no character.") from None
        except ValueError as error:
            raise BadInput(f"{origin}: {error}") from None
    if not problems:
        raise BadInput(f"{source} has no rows.")
    return DataSet(problems, digest.hexdigest())


def _columns(row: Row) -> Row:
    _check_nesting(row, 0)
    key = next((key for key in _PROMPT_COLUMNS if row.get(key) is not None), None)
    if key is None:
        if null := row.keys() & _PROMPT_COLUMNS:
            raise ValueError(f"`{min(null)}` is null.")
        raise ValueError(f"it has no `prompt` or `question`. Its columns are: {some_of(row, 10) or 'none'}.")
    prompt = row[key]
    if isinstance(prompt, str):
        if not prompt.strip():
            raise ValueError(f"`{key}` is empty.")
    elif not (isinstance(prompt, list) and prompt and all(map(_is_message, prompt))):
        raise ValueError(f"`{key}` must be text, or a list of messages that each have a `role` and a `content` text.")
    elif prompt[-1]["role"] == "assistant":
        raise ValueError(f"`{key}` ends with the assistant's turn, which is the one that the model should write.")
    columns = row | {"prompt": prompt}
    answer = row.get("answer")
    if isinstance(answer, int | float):
        columns["answer"] = json.dumps(answer)
    elif isinstance(answer, str) and key == "question":
        # GSM8K's shape: a worked solution, whose last line is `#### 72`.
        last_line = answer.strip().rpartition("\n")[2]
        columns["answer"] = last_line.rpartition("####")[2].strip() if "####" in last_line else answer
    return columns


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _check_nesting(value: Any, depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"it nests deeper than {MAX_NESTING} levels.")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)
