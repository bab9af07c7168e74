"""JSON and JSONL, one row at a time. Arrow's and pandas' readers guess types, and would change what was typed."""

import itertools
import json
import re
from typing import IO, Any

from grpo.data.problems import Row, TypedNumber
from grpo.data.text import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, NumberedRows, lines_of, require_utf8

_BLOCK = 2**20
_SPACE = re.compile(r"\s*")
_BETWEEN_ROWS = re.compile(r"\s*,?\s*")
_ONE_A_LINE = "JSONL has one JSON object on each line."


def line_rows(stream: IO[str]) -> NumberedRows:
    number = 1
    try:
        for line in lines_of(stream):
            if not line.isspace() and line:
                yield number, _object(_DECODER.decode(line), _ONE_A_LINE)
            number += 1
    except json.JSONDecodeError as error:
        raise BadRow(number, f"{error.msg} (column {error.colno}). {_ONE_A_LINE}") from None
    except (ValueError, RecursionError) as error:
        raise BadRow(number, _cause(error)) from None


def array_rows(stream: IO[str]) -> NumberedRows:
    """A list of objects, or objects one after the other, which is what `datasets` writes to a .json file."""
    window, number = _Window(stream), 1
    try:
        in_list = window.next_character(_SPACE) == "["
        window.at += in_list
        for number in itertools.count(1):
            if window.next_character(_BETWEEN_ROWS) in ("", "]"):
                break
            yield number, _object(window.value(), "A .json file holds a list of objects.")
        if in_list and not window.next_character(_SPACE):
            raise ValueError("the list is not closed, so the file may be cut short.")
        window.at += in_list
        if window.next_character(_SPACE):
            raise ValueError("there is text after the last row.")
    except (ValueError, RecursionError) as error:
        raise BadRow(number, _cause(error)) from None


class _Window:
    """Lets the decoder walk through a file that does not fit in memory."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._text, self.at = stream, "", 0

    def next_character(self, skipped: re.Pattern[str]) -> str:
        while True:
            found = skipped.match(self._text, self.at)
            assert found
            if found.end() < len(self._text) or not self._widen():
                self.at = found.end()
                return self._text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self.at)
            except json.JSONDecodeError as error:
                near = require_utf8(self._text[max(error.pos - 20, self.at) : error.pos + 20])
                if len(self._text) - self.at > MAX_ROW_CHARACTERS or not self._widen():
                    raise ValueError(f"{error.msg} near {near!r}. It is no JSON, or {TOO_LONG}") from None
            else:
                require_utf8(self._text[self.at : end])
                self.at = end
                return value

    def _widen(self) -> bool:
        block = self._stream.read(_BLOCK)
        if block:
            self._text, self.at = self._text[self.at :] + block, 0
        return bool(block)


def _object(value: Any, advice: str) -> Row:
    if not isinstance(value, dict):
        raise ValueError(f"it is no JSON object. {advice}")
    return value


def _cause(error: Exception) -> str:
    return "it nests too deeply." if isinstance(error, RecursionError) else str(error)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        raise ValueError(f"the key `{next(a for a, b in itertools.pairwise(keys) if a == b)}` stands twice.")
    return row


def _as_typed(text: str) -> float:
    if repr(plain := float(text)) == text:
        return plain
    number = TypedNumber(plain)
    number.text = text
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=_as_typed)
