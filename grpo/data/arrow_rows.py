"""Parquet and Arrow files, a batch of rows at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from grpo.data.problems import Row
from grpo.errors import BadInput

_BATCH_ROWS, _BATCH_BYTES = 1024, 2**24


def arrow_rows(name: str, file: Path, kind: str, *, decodes_json: bool) -> Iterator[Row]:
    try:
        with file.open("rb") as stream:
            for batch in _arrow_batches(stream) if kind == "arrow" else _parquet_batches(stream):
                if len(set(batch.schema.names)) < batch.num_columns:
                    raise BadInput(f"{name} has two columns of one name: {', '.join(batch.schema.names)}.")
                encoded = [field for field in batch.schema if decodes_json and "arrow.json" in str(field.type)]
                rows = _rows_within(batch.nbytes, batch.num_rows)
                for start in range(0, batch.num_rows, rows):
                    for row in batch.slice(start, rows).to_pylist():
                        yield row | {field.name: _decoded(row[field.name], field.type) for field in encoded}
    except OverflowError as error:
        raise BadInput(f"{name} has a date or time that is out of range: {error}.") from None
    except (pa.ArrowException, ValueError) as error:
        raise BadInput(f"{name} is not a whole {kind.title()} file: {error}") from None


def _arrow_batches(stream: IO[bytes]) -> Iterator[pa.RecordBatch]:
    is_file_format = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if not is_file_format:
        return iter(pa.ipc.open_stream(stream))
    reader = pa.ipc.open_file(stream)
    return map(reader.get_batch, range(reader.num_record_batches))


def _parquet_batches(stream: IO[bytes]) -> Iterator[pa.RecordBatch]:
    file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True)
    for at in range(file.num_row_groups):
        group = file.metadata.row_group(at)
        if group.num_rows:
            # The stored size counts a value that many rows repeat only once, so the first rows are measured too.
            first = next(file.iter_batches(4, row_groups=[at]))
            rows = min(_rows_within(group.total_byte_size, group.num_rows), _rows_within(first.nbytes, first.num_rows))
            yield from file.iter_batches(rows, row_groups=[at])


def _rows_within(size: int, rows: int) -> int:
    """The batch size, in rows, given that `rows` rows take `size` bytes."""
    return max(min(_BATCH_BYTES * rows // max(size, 1), _BATCH_ROWS), 1)


def _decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores what has no one schema, such as messages with tool calls, as Arrow's JSON type."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pa.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    return [_decoded(item, kind.value_type) for item in value] if is_list else value
