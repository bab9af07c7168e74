"""Python's regular expressions, matched in linear time.

Python's own engine backtracks, which on a reply that repeats itself can take minutes. So the pattern is written out
for the Rust engine that pydantic brings, which does not.
"""

import re
from collections.abc import Callable
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s"}
_CLASSES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w", "NOT_DIGIT": r"\D", "NOT_SPACE": r"\S", "NOT_WORD": r"\W"}
_PLACES = {"BEGINNING": "^", "BEGINNING_STRING": r"\A", "END_STRING": r"\z", "BOUNDARY": r"\b", "NON_BOUNDARY": r"\B"}
# Python's `$` also matches before a last line break.
_END = r"(?:$|\n\z)"


class _NeedsBacktracking(Exception):
    """Such as a lookahead, or a reference to a group."""


def matcher(pattern: str, *, whole: bool) -> Callable[[str], bool]:
    """A dot also matches a line break."""
    compiled = re.compile(pattern, re.DOTALL)
    try:
        body = _group(_parser.parse(pattern, re.DOTALL), compiled.flags & ~re.UNICODE & ~re.VERBOSE)
        schema = core_schema.str_schema(pattern=rf"\A{body}\z" if whole else body, regex_engine="rust-regex")
        return SchemaValidator(schema).isinstance_python
    except (_NeedsBacktracking, SchemaError):
        return lambda text: bool(compiled.fullmatch(text) if whole else compiled.search(text))


def _group(items: Any, on: int = 0, off: int = 0) -> str:
    if (on | off) & ~sum(_FLAGS):
        raise _NeedsBacktracking
    added, removed = ("".join(letter for flag, letter in _FLAGS.items() if flags & flag) for flags in (on, off))
    return f"(?{added}{'-' * bool(removed)}{removed}:{''.join(_written(str(kind), value) for kind, value in items)})"


def _written(kind: str, value: Any) -> str:
    match kind:
        case "LITERAL":
            return rf"\x{{{value:x}}}"
        case "NOT_LITERAL":
            return rf"[^\x{{{value:x}}}]"
        case "RANGE":
            return rf"\x{{{value[0]:x}}}-\x{{{value[1]:x}}}"
        case "CATEGORY":
            return _CLASSES[str(value).removeprefix("CATEGORY_")]
        case "ANY" | "NEGATE":
            return "." if kind == "ANY" else "^"
        case "IN":
            return f"[{''.join(_written(str(inner), item) for inner, item in value)}]"
        case "AT":
            return _PLACES.get(str(value).removeprefix("AT_"), _END)
        case "BRANCH":
            return f"(?:{'|'.join(map(_group, value[1]))})"
        case "SUBPATTERN":
            return _group(value[3], value[1], value[2])
        case "MAX_REPEAT" | "MIN_REPEAT":
            return f"{_group(value[2])}{{{value[0]},{'' if value[1] == _parser.MAXREPEAT else value[1]}}}"
    raise _NeedsBacktracking
