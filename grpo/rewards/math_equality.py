"""Decides whether a reply's answer is the reference, as mathematics.

Words, names, times and plain numbers are compared here. As formulas, `ABC` would equal `CAB`, and `2:15` equal `4:30`.
"""

import functools
import re
import unicodedata
from decimal import Decimal
from fractions import Fraction

from grpo.rewards.final_answer import Answer, Span, announced, final_answer, side_by_side
from grpo.rewards.formulas import LONGEST_FORMULA, are_equal
from grpo.rewards.numbers import NUMBER, as_number, numbers_in, plainly
from grpo.rewards.options import picked_options

_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox|boxed)\s?\{([^{}]*)\}")
_NO_MEANING = re.compile(
    r"\\(?:left|right|displaystyle)(?![a-z])|\\[ ,;!\[\]()]|\\?\$|\*\*(?![\d(])|(?<!\d)\s|\s(?!\d)"
)
_WORD = re.compile(r"(?<![^\s$])[A-Za-z]{2,}(?![^\s$,.:])")
_TIME_OR_BASE = re.compile(r"\d+(:\d+)+(?:[ap]\.?m\.?)?|\d[\dA-F.]*_\d+", re.IGNORECASE)
_DATE_OR_RANGE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d+-\d+")
_NAMES_POINTS = re.compile(r"(?<![\\A-Za-z])[A-Z]{3,}(?![a-z])|\\(?:angle|triangle|overrightarrow)")
_VALUE = re.compile(
    r"(?<!\\)\$\$?(?P<dollars>(?:(?!\s[A-Za-z]{2,}[\s,.])[^$])+)\$\$?|\\\((?P<round>.+?)\\\)|\\\[(?P<square>.+?)\\\]"
    r"|(?P<latex>(?<![^\s*])(?!\\\$)[^\s$*]*(?:\\[a-z]{2,}|\u221a)(?:[^\s$*.,]|[.,](?!\s|\Z))*)"
    rf"|(?<![\w.^])(?<!\^\{{)(?P<plain>\d+(?::\d+)+|\d{{1,4}}[-/]\d\d?[-/]\d{{1,4}}|\d[\dA-F]*_\d+|{NUMBER.pattern}"
    r"(?: ?[/^] ?\d+(?:\.\d+)?| ?\\?%)?)",
    re.DOTALL | re.ASCII,
)
_ARITHMETIC = re.compile(r"[-+*/x\u00d7\d\s.,$()]{1,80}= ?")
_IN_LATEX = {
    r"\s?(?:\u03c0|(?<=[\d ])pi\b)": r"\\pi",
    r"(?<!\\)sqrt\((\w+)\)": r"\\sqrt{\1}",
    "\u00b0": r"^\\circ",
    r"(?<=\d) ?(?:\\text\{ ?)?million\b\}?": r"\\times10^{6}",
    r"(?<=\d) ?(?:\\text\{ ?)?billion\b\}?": r"\\times10^{9}",
    r"\b(\d{1,9}) (\d{1,9})/(\d+)": r"\1\\frac{\2}{\3}",
}
_UNIT = re.compile(
    r"(?<=\d)(?:\s|\\[ ,])(?!or\b)(?P<word>[A-Za-z]{2,}[A-Za-z /]*)(?:\^\{?\d\}?)?\Z"
    r"|(?<=[\w})])(?:\s|~|\\[ ,;!])*\\(?:text|mbox|mathrm)\s?\{[\s~]*"
    r"(?![ei]\})(?P<set>[A-Za-z][A-Za-z ./]*)\}(?:\^\{?\d\}?)?\Z"
    r"|(?<=\d)(?P<joined>[cmk]m|kg|ft|mph)\Z"
)
_IN_GROUPS_OF_THREE = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_TYPOGRAPHY = {0x2013: "-", 0xA0: " ", 0x202F: " ", 0x2009: " "} | {0xFF10 + digit: str(digit) for digit in range(10)}
# The relative tolerance for a reference answer that a program printed as a float.
_FLOAT_NOISE = Decimal("1e-14")


def is_right(reply: str, reference: str) -> bool:
    """`reply` is without its reasoning. Raises `TooLarge`."""
    reply, reference = map(_in_ascii, (reply, reference))
    if _bare(reply) == _bare(reference):
        return True
    answer, expected = final_answer(reply), _expected(reference)
    if answer.place != "whole" and _are_written_alike(announced(answer.texts[-1]), expected):
        return len(answer.texts) == 1
    if re.fullmatch(r"[A-Z]", letter := _bare(expected)) and answer.place != "whole":
        return picked_options(answer) == {letter}
    return _are_equal(", ".join(_listed(answer)), expected)


def stated_answer(reply: str) -> str:
    """Without its typesetting. Numbers and fractions of one value give the same text, and other formulas may not."""
    value, _ = _value_and_unit(", ".join(_listed(final_answer(_in_ascii(reply)))))
    text = re.sub(r"\\frac(\d)(\d)$", r"\\frac{\1}{\2}", _bare(value).removeprefix("x="))
    if fraction := re.fullmatch(r"(-?)(\\frac\{\d{1,20}\}\{[1-9]\d{0,19}\}|\d{1,20}/[1-9]\d{0,19})", text):
        return fraction[1] + plainly(numbers_in(fraction[2])[0])
    return text if (number := as_number(text)) is None else plainly(number)


def _in_ascii(text: str) -> str:
    def as_fraction(sign: re.Match[str]) -> str:
        return "\\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", sign[0]).split("\N{FRACTION SLASH}"))

    def as_exact(repeating: re.Match[str]) -> str:
        whole, head, period = repeating.groups()
        value = Fraction(int(whole + head + period) - int(whole + head or 0), 10 ** len(head) * (10 ** len(period) - 1))
        return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"

    text = re.sub("[\u00bc-\u00be\u2150-\u215e]", as_fraction, text.translate(_TYPOGRAPHY))
    return re.sub(r"(?<!\d)(\d{0,20})\.(\d{0,20})\\overline\{(\d{1,20})\}", as_exact, text)


@functools.lru_cache(maxsize=64)
def _expected(reference: str) -> str:
    """A reference may be a whole solution."""
    answer = final_answer(reference)
    return _in_latex(reference) if answer.place == "end" else ", ".join(_listed(answer))


def _listed(answer: Answer) -> list[str]:
    texts = [*map(_in_latex, answer.texts)]
    if answer.place == "whole":
        return texts
    return list(dict.fromkeys(value for text in texts for value in _values(text, answer.place == "start")))


def _in_latex(text: str) -> str:
    for plain, latex in _IN_LATEX.items():
        text = re.sub(plain, latex, text)
    return text


def _values(prose: str, at_the_start: bool) -> list[str]:
    """The first or the last formula or number, with those that are listed beside it."""
    sentence = (re.split(r"\.\s|\n", prose, maxsplit=1)[0] if at_the_start else prose).strip().removesuffix(".")
    has_operators = re.search(r"\d[A-Za-z]|[A-Za-z] ?[-+^]|[(\[].*,.*[)\]]", sentence) and not re.search(
        r"\$|\\[(\[]", sentence
    )
    if has_operators and not _WORD.search(re.sub(r"\^\d\b", " ", _WRAPPED.sub("", sentence))):
        return [sentence]
    if at_the_start and (working := _ARITHMETIC.match(prose)):
        prose = prose[working.end() :]
    kinds = ("dollars", "round", "square", "latex", "plain")
    spans = [Span(*found.span(), next(filter(None, found.group(*kinds)))) for found in _VALUE.finditer(prose)]
    # Neither the power of a unit, nor a value that is denied.
    spans = [span for span in spans if span.text[0] != "^" and not prose.endswith("not ", 0, span.start)]
    run = side_by_side(prose, spans, from_the_start=at_the_start)
    if run and not at_the_start and _WORD.search(prose, run[-1].end) and " or " not in prose[run[0].start :]:
        run = run[-1:]  # Within a sentence, as in "On day 3, 18 are left", they are no list.
    return [span.text for span in run] or [""]


def _bare(text: str) -> str:
    """Strips markup that affects only the typesetting."""
    text = _NO_MEANING.sub("", _WRAPPED.sub(r"\1", text)).removesuffix(".")
    text = re.sub(r"_\{(\d+)\}", r"_\1", re.sub(r"\\[dt]frac", r"\\frac", text))
    return re.sub(r"^\(([A-Za-z])\)$|^0(?=\d:)", r"\1", text)


def _are_written_alike(given: str, expected: str) -> bool:
    ours, theirs = _bare(given), _bare(expected)
    if _TIME_OR_BASE.fullmatch(theirs) or (theirs.isalpha() and len(theirs) > 1 and not theirs.isupper()):
        ours, theirs = (re.sub(r"(?<=[ap])\.", "", text.lower()) for text in (ours.rpartition("=")[2], theirs))
    return bool(ours) and ours == theirs


def _are_equal(given: str, expected: str) -> bool:
    if _are_written_alike(given, expected):
        return True
    (given, our_unit), (expected, their_unit) = map(_value_and_unit, (given, expected))
    ours, theirs = _bare(given), _bare(expected)
    # A unit has many spellings, but two symbols that differ are two units.
    if our_unit != their_unit and all(0 < len(unit) <= 2 for unit in (our_unit, their_unit)):
        return False
    found, wanted = (as_number(re.sub(r"^\\?\$|\$$", "", text)) for text in (given, expected))
    if found is not None and wanted is not None:
        is_noisy = "." in theirs and len(wanted.as_tuple().digits) > 15
        return found == wanted or (is_noisy and abs(found - wanted) < _FLOAT_NOISE * abs(wanted))
    # math-verify would pass over words.
    if wanted is not None and re.search(r"(?<!\\)\bor\b", _WRAPPED.sub(r" \1 ", given).strip()):
        return False
    stated = ours.rpartition("=")[2]
    is_literal = _TIME_OR_BASE.fullmatch(theirs) or _DATE_OR_RANGE.fullmatch(theirs)
    if not ours or is_literal or (theirs.isalpha() and stated.isalpha()):
        return stated == theirs
    if _bases(ours) != _bases(theirs) or (_NAMES_POINTS.search(theirs) and _capitals(ours) != _capitals(theirs)):
        return False
    return (
        _unread_marks(given) == _unread_marks(expected) and _have_as_many(ours, theirs) and are_equal(given, expected)
    )


def _value_and_unit(text: str) -> tuple[str, str]:
    unit = _UNIT.search(text := text.strip()) if len(text) <= LONGEST_FORMULA else None
    value = text[: unit.start()] if unit else text
    value = value.replace(" ", "") if _IN_GROUPS_OF_THREE.fullmatch(value) else value
    return value, next(filter(None, unit.groups())).strip(" .").lower() if unit else ""


def _unread_marks(text: str) -> tuple[int, bool]:
    """What the parser would miss: it drops primes, and adds up numbers that have only a space between them."""
    return text.rpartition("=")[2].replace("\\prime", "'").count("'"), bool(re.fullmatch(r"\d+( +\d+)+", text))


def _have_as_many(ours: str, theirs: str) -> bool:
    """False for two lists of numbers of different lengths, which the parser would compare as sets."""
    are_lists = all(re.fullmatch(r"-?\d+(,-?\d+)+", text) for text in (ours, theirs))
    return not are_lists or ours.count(",") == theirs.count(",")


def _bases(text: str) -> list[str]:
    return sorted(re.findall(r"\d_(\d+)", text))


def _capitals(text: str) -> list[str]:
    """A name that only stands before an equals sign is no part of the answer."""
    return re.findall(r"(?<!\\)[A-Z]", text.rpartition("=")[2])
