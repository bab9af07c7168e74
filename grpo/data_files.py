"""Reads the rows of a data file, each with the number that a person would find it under."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo.errors import BadInput, suggestion
from grpo.toy_data import TOY_DATA

MAX_LINE_BYTES = 16_000_000
_HUB_PREFIX = "hf://datasets/"

Row = dict[str, Any]


def read_rows(source: str) -> Iterator[tuple[int, Row]]:
    if source.startswith("builtin:"):
        if source not in TOY_DATA:
            raise BadInput(f"There is no data set {source}.{suggestion(source, TOY_DATA)}")
        yield from enumerate(TOY_DATA[source](), 1)
        return
    file = _download(source) if source.startswith("hf://") else Path(source)
    try:
        yield from _parquet_rows(file) if source.lower().endswith(".parquet") else _jsonl_rows(file)
    except OSError as error:
        raise BadInput(f"The data file {source} cannot be read: {error.strerror or error}.") from None


def _download(source: str) -> Path:
    from huggingface_hub import hf_hub_download

    from grpo.hub_client import downloading

    parts = source.removeprefix(_HUB_PREFIX).split("/", 2)
    if not source.startswith(_HUB_PREFIX) or len(parts) < 3:
        raise BadInput(f"Write a data file on the Hub as {_HUB_PREFIX}OWNER/NAME/FILE, and not {source}.")
    with downloading(f"{source} cannot be fetched"):
        return Path(hf_hub_download("/".join(parts[:2]), parts[2], repo_type="dataset"))


def _parquet_rows(file: Path) -> Iterator[tuple[int, Row]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with file.open("rb") as stream:
            batches = pq.ParquetFile(stream).iter_batches()
            yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pa.ArrowException as error:
        raise BadInput(f"{file} is not a Parquet file: {error}") from None


def _jsonl_rows(file: Path) -> Iterator[tuple[int, Row]]:
    with file.open("rb") as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_BYTES + 1), b""), 1):
            try:
                row = _parse_line(line)
            except ValueError as error:
                raise BadInput(f"{file}, row {number}: {error}") from None
            if row is not None:
                yield number, row


def _parse_line(line: bytes) -> Row | None:
    if len(line) > MAX_LINE_BYTES:
        raise ValueError(f"the line is over {MAX_LINE_BYTES // 10**6} MB.")
    try:
        text = line.decode("utf-8-sig")
        if not text.strip():
            return None
        row = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} (column {error.colno}). JSONL has one JSON object on each line.") from None
    except RecursionError:
        raise ValueError("it nests too deeply.") from None
    if not isinstance(row, dict):
        raise ValueError("it is no JSON object. JSONL has one JSON object on each line.")
    return row


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row: Row = {}
    for key, value in pairs:
        if key in row:
            raise ValueError(f"the key `{key}` stands twice.")
        row[key] = value
    return row
