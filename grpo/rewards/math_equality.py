"""Decides whether an answer equals the reference as mathematics.

math-verify compares formulas. Left to itself it reads words as products and times as ratios, rounds small numbers to
zero, and gives up by the clock. So those are decided here, and it gets only what is small enough to finish.
"""

import functools
import logging
import re
from typing import Any

from grpo.rewards.final_answer import Answer, final_answer
from grpo.rewards.numbers import NUMBER, as_number

LONGEST_FORMULA, DEEPEST_NESTING = 400, 6
_LARGEST_EXPONENT, _LARGEST_POWER_OF_A_NUMBER, _LARGEST_FACTORIAL = 100, 10_000, 1000
_END_OF_PROSE = 1000

_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox|boxed)\s?\{([^{}]*)\}")
_NO_MEANING = re.compile(r"\\(?:left|right|displaystyle)(?![a-z])|\\[ ,;!\[\]()]|\\?\$|\*\*(?![\d(])|\s")
_FORMULA = re.compile(r"(?<!\\)\$\$?([^$]+)\$|\\\((.{1,1000}?)\\\)|\\\[(.{1,1000}?)\\\]", re.DOTALL)
_ONLY_LIKE_THIS = re.compile(r"[A-Za-z]+|\d+(:\d+)+(?:[ap]\.?m\.?)?|\d[\dA-F.]*_\d+", re.IGNORECASE)
_NAMES = re.compile(r"(?<![\\A-Za-z])[A-Z]{2,}|\d_\{?(\d+)")
_EXPONENT = re.compile(
    r"(?P<of_a_number>\d\}?\s?)?(?:\^|\*\*)\s?(?:\{(?P<group>[^{}]*)|\(?(?P<bare>-?\d+)\)?(?P<tower>\^|\*\*)?)"
)
_SLOW = re.compile(r"\\(?:int|iint|sum|prod|lim|det)(?![a-z])")
_LATEX = re.compile(r"[\\^_{]")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{2,}")
_LETTER = re.compile(r"\(([A-Za-z])\)|(?<![\w\\'])([A-Z])(?![\w']| [a-z])")
_PLAIN = re.compile(
    r"(?<![\w.])(?:\d+(?::\d+)+|\d[\dA-F]*_\d+)|" + rf"(?:{NUMBER.pattern})(?: ?/ ?\d+(?:\.\d+)?| ?\\?%)?", re.ASCII
)
_BETWEEN_GUESSES = re.compile(r"[\s$]*(?:[,;][\s$]*)?(?:(?:or|and)\b[\s$]*(?:maybe\b|perhaps\b)?)?[\s$(]*")

# They warn that their alarms are off, which is the point.
for _module in ("math_verify.parser", "math_verify.grader"):
    logging.getLogger(_module).setLevel(logging.ERROR)


class TooLarge(Exception):
    """Comparing the answer could take any length of time."""


def is_right(reply: str, reference: str) -> bool:
    """`reply` is without its reasoning. Raises `TooLarge`."""
    expected = _expected(reference)
    if _bare(reply) == _bare(reference):
        return True
    answer = final_answer(reply)
    if answer.is_prose and [*map(_bare, answer.texts)] == [_bare(expected)]:
        return True
    return _are_equal(", ".join(_listed(answer, expected)), expected)


@functools.lru_cache(maxsize=64)
def _expected(reference: str) -> str:
    """A reference may be a whole solution."""
    if "\\boxed" in reference or (_FORMULA.search(reference) and len(_WORD.findall(_FORMULA.sub("", reference))) > 1):
        return ", ".join(_listed(final_answer(reference), ""))
    return reference


def _listed(answer: Answer, expected: str) -> list[str]:
    return [part for text in answer.texts for part in (_in_prose(text, expected) if answer.is_prose else [text])]


def _in_prose(text: str, expected: str) -> list[str]:
    """The last formula, number or letter, with those that are listed just before it."""
    text = text[-_END_OF_PROSE:].strip().removesuffix(".")
    formulas = [found for found in _FORMULA.finditer(text) if not _WORD.search(_WRAPPED.sub("", found[0]))]
    if not formulas and _LATEX.search(text) and not _WORD.search(_WRAPPED.sub("", text)):
        return [text]
    if re.fullmatch(r"[A-Za-z]", _bare(expected)):
        found = [*_LETTER.finditer(text)] or formulas
    else:
        after = formulas[-1].end() if formulas else 0
        found = [*_PLAIN.finditer(text, after)] or formulas
        is_one_formula = not formulas and not _WORD.search(text) and re.search(r"[A-Za-z(\[]", text)
        found = [] if is_one_formula else found
    first = len(found) - 1
    while first > 0 and _BETWEEN_GUESSES.fullmatch(text[found[first - 1].end() : found[first].start()][:40]):
        first -= 1
    parts = [one[0] if one.re is _PLAIN else next(filter(None, one.groups())) for one in found[max(first, 0) :]]
    return list(dict.fromkeys(parts)) or [text]


def _bare(text: str) -> str:
    """Without what only shapes how it is set."""
    text = _NO_MEANING.sub("", _WRAPPED.sub(r"\1", text.strip().removesuffix(".")))
    text = re.sub(r"_\{(\d+)\}", r"_\1", re.sub(r"\\[dt]frac", r"\\frac", text))
    return re.sub(r"^\(([A-Za-z])\)$|^0(?=\d:)", r"\1", text)


def _are_equal(given: str, expected: str) -> bool:
    ours, theirs = _bare(given), _bare(expected)
    if not ours or ours == theirs:
        return bool(ours)
    values = [as_number(re.sub(r"^\\?\$|\$$", "", text.strip())) for text in (given, expected)]
    if None not in values:
        return values[0] == values[1]
    if _ONLY_LIKE_THIS.fullmatch(theirs):
        is_word = theirs.isalpha() and len(theirs) > 2 and not theirs.isupper()
        stated = ours.rpartition("=")[2]
        return stated.lower() == theirs.lower() if is_word or not theirs.isalpha() else stated == theirs
    if _names(given) != _names(expected):
        return False
    _require_small(given, expected)
    from math_verify import verify

    pair = [_parsed(text) for text in (expected, given)]
    return bool(verify(*pair, timeout_seconds=None)) and not _differ_though_small(*pair)


def _names(text: str) -> list[str]:
    """Of points, and the bases of numbers. A name that only stands before an equals sign is no part of the answer."""
    return sorted(found[1] or found[0] for found in _NAMES.finditer(_WRAPPED.sub("", text).rpartition("=")[2]))


def _require_small(given: str, expected: str) -> None:
    depth = deepest = 0
    for bracket in re.findall(r"[][(){}]", given):
        depth += 1 if bracket in "[({" else -1
        deepest = max(deepest, depth)
    factorials = [float(number) for number in re.findall(r"(\d+)[)}]?\s?(?:!|\\choose)", given)]
    factorials += [float(number) for number in re.findall(r"binom\s?\{(\d+)", given)]
    if (
        len(given) > LONGEST_FORMULA
        or deepest > DEEPEST_NESTING
        or given.count("{") - given.count("\\{") != given.count("}") - given.count("\\}")
        or max(factorials, default=0) > _LARGEST_FACTORIAL
        or re.search(r"![)}]*\s?[!^]", given)
        or (_SLOW.search(given) and not _SLOW.search(expected))
        or _has_a_huge_power(given)
    ):
        raise TooLarge


def _has_a_huge_power(text: str) -> bool:
    total = 1.0
    for power in _EXPONENT.finditer(text):
        exponent = power["group"] or power["bare"] or ""
        size = max(map(float, re.findall(r"\d+", exponent)), default=1.0)
        if power["tower"] or re.search(r"\d\s?(?:[!^]|\*\*)", exponent):
            return True
        if size > (_LARGEST_POWER_OF_A_NUMBER if power["of_a_number"] else _LARGEST_EXPONENT):
            return True
        # A bracket that is raised may hold a power itself.
        total = total * size if text[: power.start()].rstrip().endswith((")", "}")) else max(total, size)
    return total > _LARGEST_POWER_OF_A_NUMBER


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    def written_out(found: re.Match[str]) -> str:  # In 1e-5, math-verify would see Euler's number.
        return rf"{found[1]} \times 10^{{{int(found[2])}}}"

    formula = re.sub(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?!\w)", written_out, text)
    formula = re.sub(r"(?<!\\)\$", "", formula).replace("\n", " ")
    options = {"fallback_mode": "no_fallback", "extraction_mode": "first_match", "parsing_timeout": None}
    return list(parse(f"$\\boxed{{{formula}}}$", [LatexExtractionConfig()], **options))


def _differ_though_small(expected: list[Any], given: list[Any]) -> bool:
    """math-verify compares six decimal places, in which all small numbers are zero."""
    sides = [getattr(found[0], "rhs", found[0]) for found in (expected, given)]
    if not all(getattr(side, "is_number", False) for side in sides):
        return False
    try:
        wanted, found = (complex(side) for side in sides)
    except TypeError:  # Such as a percentage.
        return False
    return abs(wanted) < 0.01 and abs(wanted - found) > 1e-4 * abs(wanted) + 1e-300
