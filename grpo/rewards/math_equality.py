"""Decides whether a reply's answer is the reference, as mathematics.

Words, names, times and plain numbers are compared here. As formulas, `ABC` would equal `CAB`, and `2:15` equal `4:30`.
"""

import functools
import re
from decimal import Decimal

from grpo.rewards.final_answer import Answer, Span, announced, final_answer, side_by_side
from grpo.rewards.formulas import are_equal
from grpo.rewards.numbers import NUMBER, as_number
from grpo.rewards.options import picked_options

_WRAPPED = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox|boxed)\s?\{([^{}]*)\}")
_NO_MEANING = re.compile(
    r"\\(?:left|right|displaystyle)(?![a-z])|\\[ ,;!\[\]()]|\\?\$|\*\*(?![\d(])|(?<!\d)\s|\s(?!\d)"
)
_WORD = re.compile(r"(?<![^\s$])[A-Za-z]{2,}(?![^\s$,.:])")
_TIME_OR_BASE = re.compile(r"\d+(:\d+)+(?:[ap]\.?m\.?)?|\d[\dA-F.]*_\d+", re.IGNORECASE)
_NAMES_POINTS = re.compile(r"(?<![\\A-Za-z])[A-Z]{3,}(?![a-z])|\\(?:angle|triangle|overrightarrow)")
_VALUE = re.compile(
    r"(?<!\\)\$\$?(?P<dollars>(?:(?!\s[A-Za-z]{2,}[\s,.])[^$])+)\$\$?|\\\((?P<round>.+?)\\\)|\\\[(?P<square>.+?)\\\]"
    r"|(?P<latex>(?<![^\s*])(?!\\\$)[^\s$*]*(?:\\[a-z]{2,}|\u221a)(?:[^\s$*.,]|[.,](?!\s|\Z))*)"
    rf"|(?<![\w.^])(?<!\^\{{)(?P<plain>\d+(?::\d+)+|\d[\dA-F]*_\d+|{NUMBER.pattern}"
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
_UNIT = re.compile(r"(?<=\d)(?:\s|\\[ ,])(?!or\b)[A-Za-z]{2,}[A-Za-z /]*\Z")
# What is left of a float's last digits, when a program has written the reference.
_FLOAT_NOISE = Decimal("1e-14")


def is_right(reply: str, reference: str) -> bool:
    """`reply` is without its reasoning. Raises `TooLarge`."""
    if _bare(reply) == _bare(reference):
        return True
    answer, expected = final_answer(reply), _expected(reference)
    if answer.place != "whole" and _are_written_alike(announced(answer.texts[-1]), expected):
        return len(answer.texts) == 1
    if re.fullmatch(r"[A-Z]", letter := _bare(expected)) and answer.place != "whole":
        return picked_options(answer) == {letter}
    return _are_equal(", ".join(_listed(answer)), expected)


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
    """Without what only shapes how it is set."""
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
    ours, theirs = _bare(given), _bare(expected)
    found, wanted = (as_number(re.sub(r"^\\?\$|\$$", "", _UNIT.sub("", text.strip()))) for text in (given, expected))
    if found is not None and wanted is not None:
        is_noisy = "." in theirs and len(wanted.as_tuple().digits) > 15
        return found == wanted or (is_noisy and abs(found - wanted) < _FLOAT_NOISE * abs(wanted))
    # math-verify would take a letter for a unit, and pass over words.
    if wanted is not None and re.search(r"(?<!\\)\bor\b|^[\d.]+[a-z]$", _WRAPPED.sub(r" \1 ", given).strip()):
        return False
    stated = ours.rpartition("=")[2]
    if not ours or _TIME_OR_BASE.fullmatch(theirs) or (theirs.isalpha() and stated.isalpha()):
        return stated == theirs
    if _bases(ours) != _bases(theirs) or (_NAMES_POINTS.search(theirs) and _capitals(ours) != _capitals(theirs)):
        return False
    return are_equal(given, expected)


def _bases(text: str) -> list[str]:
    return sorted(re.findall(r"\d_(\d+)", text))


def _capitals(text: str) -> list[str]:
    """A name that only stands before an equals sign is no part of the answer."""
    return re.findall(r"(?<!\\)[A-Z]", text.rpartition("=")[2])
