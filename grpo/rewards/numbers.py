"""Numbers as people and programs write them."""

import operator
import re
from collections.abc import Callable
from decimal import Context, Decimal
from functools import partial

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_POWER = r"[eE][-+]?\d{1,3}(?!\w)| ?(?:\\times|\\cdot|[*x\u00d7]) ?10\^(?:\{[-+]?\d{1,3}\}|[-+]?\d{1,3}(?!\d))"
# A minus sign counts unless it joins two things, as in "10-12". A comma counts only as a thousands separator.
NUMBER = re.compile(rf"(?P<sign>(?<![\w)])[-\u2212\u2013]\\?\$?)?(?P<digits>{_DIGITS})(?P<power>{_POWER})?", re.ASCII)
# Written with several numbers, each of these stands for one.
_COMPOUNDS: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    r"\\[dt]?frac\{(\d{1,20})\}\{([1-9]\d{0,19})\}": operator.truediv,
    r"(?<![\w./])(\d{1,20})/([1-9]\d{0,19})(?![\d/]|\.\d)": operator.truediv,
    r"(?<![\w.*\u00d7])(?<![x*\u00d7] )(?<!times )(?<!cdot )([1-9]\d{0,5})\^\{?(-?\d\d?)(?![\d.]\d)\}?": operator.pow,
    r"(?<![\w.])(\d{0,20})\\sqrt\{(\d{1,20})\}": lambda factor, square: factor * square.sqrt(),
}
_WIDE = Context(prec=1000)
_POWER_OF_A_UNIT = re.compile(r"(?<=[A-Za-z}])\^(?:\{-?\d\}|-?\d(?!\d))", re.ASCII)


def numbers_in(text: str) -> list[Decimal]:
    """A fraction, a power or a root is one number, and the power in a unit such as cm^2 is none."""
    text = _POWER_OF_A_UNIT.sub("", text)
    for pattern, operation in _COMPOUNDS.items():
        text = re.sub(pattern, partial(_worked_out, operation), text, flags=re.ASCII)
    return [*map(_value, NUMBER.finditer(text))]


def as_number(text: str) -> Decimal | None:
    """The value of `text`, if it is a single number and nothing else."""
    return _value(found) if (found := NUMBER.fullmatch(text.strip())) else None


def plainly(number: Decimal) -> str:
    """The same text for equal numbers."""
    return f"{(number.copy_abs() if number.is_zero() else number).normalize(_WIDE):f}"


def _worked_out(operation: Callable[[Decimal, Decimal], Decimal], found: re.Match[str]) -> str:
    return f"{operation(Decimal(found[1] or 1), Decimal(found[2])):f}"


def _value(found: re.Match[str]) -> Decimal:
    exponent = re.findall(r"[-+]?\d+", found["power"] or "0")[-1]
    return Decimal(f"{'-' * bool(found['sign'])}{re.sub(r'[^0-9.]', '', found['digits'])}e{exponent}")
