"""Reads the rows of a data file, each with the number that a person would find it under."""

import gzip
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from grpo.data.json_rows import array_rows, line_rows
from grpo.data.table_rows import table_rows
from grpo.data.text import BadRow, NumberedRows
from grpo.errors import BadInput

# In the order of preference, for a folder that holds its data in several.
FORMATS = ("parquet", "arrow", "jsonl", "ndjson", "json", "csv", "tsv")
_BATCH_ROWS = 1024


def format_of(name: str) -> str | None:
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    return suffix if suffix in FORMATS and "." in name else None


def read_rows(name: str, file: Path, headings: Collection[str]) -> NumberedRows:
    """`name` is what the user calls the file. A table's header is the line that has the most of `headings`."""
    kind = format_of(name)
    if kind is None:
        raise BadInput(f"{name} is no data file. Its name must end in one of .{', .'.join(FORMATS)}.")
    try:
        if kind in ("parquet", "arrow"):
            yield from enumerate(_arrow_rows(name, file, kind), 1)
            return
        with _text(name, file) as stream:
            if kind in ("csv", "tsv"):
                yield from table_rows(stream, headings, "\t" if kind == "tsv" else ",")
            else:
                yield from array_rows(stream) if kind == "json" else line_rows(stream)
    except BadRow as error:
        raise BadInput(f"{name}, row {error.number}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(name, error) from None


def unreadable(name: str, error: Exception) -> BadInput:
    return BadInput(f"The data file {name} cannot be read: {getattr(error, 'strerror', None) or error}.")


def _text(name: str, file: Path) -> IO[str]:
    # Bytes that are no UTF-8 pass as surrogates, so that the row that holds them can be named.
    opener = gzip.open if name.lower().endswith(".gz") else open
    stream: IO[str] = opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return stream


def _arrow_rows(name: str, file: Path, kind: str) -> Iterator[dict[str, object]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with file.open("rb") as stream:
            if kind == "arrow":
                batches = pa.ipc.open_stream(stream)
            else:
                batches = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False).iter_batches(_BATCH_ROWS)
            for batch in batches:
                if len(set(batch.schema.names)) < batch.num_columns:
                    raise BadInput(f"{name} has two columns of one name: {', '.join(batch.schema.names)}.")
                yield from batch.to_pylist()
    except OverflowError as error:
        raise BadInput(f"{name} has a date or time that is out of range: {error}.") from None
    except (pa.ArrowException, ValueError) as error:
        raise BadInput(f"{name} is not a whole {kind.title()} file: {error}") from None
