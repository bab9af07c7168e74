"""Numbers as people and programs write them."""

import re
from decimal import Decimal

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_POWER = r"[eE][-+]?\d{1,3}(?!\w)| ?(?:\\times|\\cdot|[*x\u00d7]) ?10\^(?:\{[-+]?\d{1,3}\}|[-+]?\d{1,3}(?!\d))"
# A minus sign counts unless it joins two things, as in "10-12". A comma counts only as a thousands separator.
NUMBER = re.compile(rf"(?P<sign>(?<![\w)])[-\u2212]\\?\$?)?(?P<digits>{_DIGITS})(?P<power>{_POWER})?", re.ASCII)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d{1,20})\}\{([1-9]\d{0,19})\}", re.ASCII)
_POWER_OF_A_UNIT = re.compile(r"(?<=[A-Za-z}])\^(?:\{-?\d\}|-?\d(?!\d))", re.ASCII)


def numbers_in(text: str) -> list[Decimal]:
    """A LaTeX fraction is one number, and the power in a unit such as cm^2 is none."""
    text = _FRACTION.sub(lambda found: f"{Decimal(found[1]) / Decimal(found[2]):f}", _POWER_OF_A_UNIT.sub("", text))
    return [*map(_value, NUMBER.finditer(text))]


def as_number(text: str) -> Decimal | None:
    """If it is one number and nothing else."""
    return _value(found) if (found := NUMBER.fullmatch(text.strip())) else None


def _value(found: re.Match[str]) -> Decimal:
    exponent = re.findall(r"[-+]?\d+", found["power"] or "0")[-1]
    return Decimal(f"{'-' * bool(found['sign'])}{re.sub(r'[^0-9.]', '', found['digits'])}e{exponent}")
