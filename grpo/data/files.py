"""Reads the rows of a data file, each with its row number for error messages."""

import gzip
import re
import zlib
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import IO

from grpo.data.json_rows import array_rows, line_rows
from grpo.data.problems import Problem, Row
from grpo.data.table_rows import table_rows
from grpo.data.text import BadRow, NumberedRows
from grpo.errors import BadInput

# In the order of preference, for a folder that holds its data in several.
FORMATS = ("parquet", "arrow", "jsonl", "ndjson", "json", "csv", "tsv")
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|summe|average|mean)( ?\(.*\))?:?", re.IGNORECASE)
_ERRORS = {"#DIV/0!", "#N/A", "#REF!", "#VALUE!", "#NAME?", "#NUM!", "#NULL!"}
# A decimal comma, and an accountant's two ways to write a negative number.
_LOCAL_NUMBER = re.compile(r"-?\d+,\d\d?|[\d.]+-|\([\d.]+\)")
_FIGURE = re.compile(r"-?[\d\s.,%$]*")


def format_of(name: str) -> str | None:
    suffix = name.lower().removesuffix(".gz").rpartition(".")[2]
    return suffix if suffix in FORMATS and "." in name else None


def read_rows(name: str, file: Path, headings: Collection[str], *, is_strict: bool = True) -> NumberedRows:
    """`name` is what the user calls the file. A table's header is the line that has the most of `headings`."""
    kind = format_of(name)
    if kind is None:
        raise BadInput(f"{name} is no data file. Its name must end in one of .{', .'.join(FORMATS)}.")
    try:
        if kind in ("parquet", "arrow"):
            from grpo.data.arrow_rows import arrow_rows

            yield from enumerate(arrow_rows(name, file, kind, decodes_json=is_strict), 1)
            return
        with _text(name, file) as stream:
            if kind in ("csv", "tsv"):
                rows = table_rows(stream, headings, "\t" if kind == "tsv" else ",")
                yield from _refusing_a_total(_refusing_errors(rows, headings)) if is_strict else rows
            else:
                yield from array_rows(stream) if kind == "json" else line_rows(stream)
    except BadRow as error:
        raise BadInput(f"{name}, row {error.number}: {error}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise unreadable(name, error) from None


def _refusing_errors(rows: NumberedRows, headings: Collection[str]) -> NumberedRows:
    for number, cells in rows:
        for name in (name for name in cells if name.strip().lower() in headings):
            if (cell := cells[name].strip()) in _ERRORS:
                raise BadRow(
                    number, f"`{name}` is a spreadsheet's error, {cell}. Mend it, or set `data.strict: false`."
                )
        yield number, cells


def _refusing_a_total(rows: NumberedRows) -> NumberedRows:
    """Refuses a spreadsheet's totals row: one of the last three, with one label among numbers and empty cells."""
    last: deque[tuple[int, Row]] = deque(maxlen=3)
    for row in rows:
        last.append(row)
        yield row
    for number, cells in last:
        labels = [cell.strip() for cell in cells.values() if not _FIGURE.fullmatch(cell)]
        if len(labels) == 1 and _TOTAL.fullmatch(labels[0]):
            raise BadRow(
                number, f"`{labels[0]}` looks like a spreadsheet's total. Delete it, or set `data.strict: false`."
            )


def require_plain_number(problem: Problem) -> None:
    """Refuses a CSV or TSV answer in a local number format, such as `4,5`, which `math` would misread."""
    is_from_a_table = format_of(problem.origin.rpartition(", row ")[0]) in ("csv", "tsv")
    if is_from_a_table and _LOCAL_NUMBER.fullmatch(answer := str(problem.answer).strip()):
        raise BadInput(
            f"{problem.origin}: the answer `{answer}` may be a number in a spreadsheet's local format, which `math` "
            "would misread. Write it as 4.5 or -2, or a list as `4, 5`, or set `data.strict: false`."
        )


def unreadable(name: str, error: Exception) -> BadInput:
    return BadInput(f"The data file {name} cannot be read: {getattr(error, 'strerror', None) or error}.")


def _text(name: str, file: Path) -> IO[str]:
    # Bytes that are no UTF-8 pass as surrogates, so that the row that holds them can be named.
    opener = gzip.open if name.lower().endswith(".gz") else open
    stream: IO[str] = opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return stream
