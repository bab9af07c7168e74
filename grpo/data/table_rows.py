"""CSV and TSV as spreadsheets save them. Every cell is text."""

import csv
import itertools
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO

from grpo.data.text import MAX_ROW_CHARACTERS, BadRow, NumberedRows, lines_of

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20


def table_rows(stream: IO[str], headings: Collection[str], usual_delimiter: str) -> NumberedRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines, top, number = lines_of(stream), [], 0
    try:
        for line in itertools.islice(lines, _LINES_BEFORE_HEADER + 1):
            top.append(line)
            number += 1
        number, delimiter = _find_header(top, headings, usual_delimiter)
        # If the header has a space after its delimiters, such spaces in the rows are only formatting.
        is_spaced = any(f"{delimiter} " in line for line in top[number : number + 1])
        records = _records(itertools.chain(top[number:], lines), delimiter, is_spaced)
        header = next(records, [])
        names = _names(header)
        is_padded = any(name != name.rstrip() for name in header[:-1])
        number += 1
        for cells in records:
            if cells != header and "".join(cells).strip():
                yield number + 1, _row(names, [cell.strip() for cell in cells] if is_padded else cells, delimiter)
            number += 1
    except csv.Error as error:
        advice = "A cell that holds a quote must stand in quotes, with its own quotes doubled."
        raise BadRow(number + 1, f"{error}. {advice}") from None
    except ValueError as error:
        raise BadRow(number + 1, error) from None


def _records(lines: Iterator[str], delimiter: str, is_spaced: bool = True) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=is_spaced)


def _find_header(top: list[str], headings: Collection[str], usual: str) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter."""

    def merit(candidate: tuple[int, str]) -> tuple[int, ...]:
        above, delimiter = candidate
        cells: list[str] = []
        with suppress(csv.Error):
            cells = next(_records(iter(top[above : above + 1]), delimiter), [])
        known = {cell.strip().lower() for cell in cells}.intersection(headings)
        # Prefer the first line with a known column name. A line with a single cell may be a title, so it ranks lower.
        return (
            bool(known),
            bool(known) and sum(map(bool, cells)) > 1,
            -above if cells else -len(top),
            len(known),
            len(cells),
        )

    return max(itertools.product(range(max(len(top), 1)), usual + _DELIMITERS), key=merit)


def _names(header: list[str]) -> list[str]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    named = sorted(filter(None, names))
    for name, following in itertools.pairwise(named):
        if name == following:
            raise ValueError(f"the column `{name}` stands twice.")
    return names


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
        raise ValueError(
            f"it has {len(cells)} cell(s), and the header has {len(names)}. "
            f"A cell that holds {delimiter!r} or a line break must stand in quotes."
        )
    if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
        raise ValueError("a cell starts with a quote and runs over several rows. Put it in quotes, and double its own.")
    row = dict(zip(names, cells, strict=False))
    row.pop("", None)  # Such as the index that pandas writes.
    return row
