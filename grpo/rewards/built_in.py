"""The rewards that a recipe can name without a file. Each gives 1 for a right answer and 0 for a wrong one."""

import functools
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

# A minus sign counts unless it joins two things, as in "10-12". A comma counts only as a thousands separator.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)
_MARKED_NUMBER = re.compile(rf"####[ \t]*\$?({_NUMBER.pattern})\.?\s*\Z", re.ASCII)


def exact(completion: str, answer: str) -> float:
    """The completion is the answer, apart from white space around it."""
    return float(completion.strip() == answer.strip())


def number(completion: str, answer: str, pick: str = "last") -> float:
    """The completion's last (or first) number has the answer's value."""
    if pick not in ("first", "last"):
        raise ValueError(f"`pick` is `first` or `last`, and not {pick!r}")
    expected = _numbers(answer)
    if len(expected) != 1:
        raise ValueError(f"the answer {answer[:80]!r} is not one number")
    found = _numbers(completion)
    return float(bool(found) and found[0 if pick == "first" else -1] == expected[0])


def math(completion: str, answer: str) -> float | None:
    """The completion's final answer equals the answer as mathematics. None if math-verify cannot read the answer."""
    from math_verify import parse, verify

    expected = _parsed_answer(answer)
    if not expected:
        return None
    # math-verify does not know GSM8K's closing `#### 72`, and would take the text between two prices for a formula.
    marked = _MARKED_NUMBER.search(completion)
    return float(verify(expected, parse(f"${_numbers(marked[1])[0]:f}$" if marked else completion)))


@functools.lru_cache(maxsize=64)
def _parsed_answer(answer: str) -> list[Any]:
    from math_verify import parse

    if _NUMBER.fullmatch(answer.strip()):
        answer = f"{_numbers(answer)[0]:f}"
    is_delimited = "\\boxed" in answer or answer.replace("\\$", "").count("$") >= 2
    return list(parse(answer if is_delimited else f"${answer}$", fallback_mode="no_fallback"))


def _numbers(text: str) -> list[Decimal]:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return [Decimal(digits.replace(",", "").replace("$", "")) for digits in found]


BUILT_IN: dict[str, Callable[..., float | None]] = {"exact": exact, "number": number, "math": math}
