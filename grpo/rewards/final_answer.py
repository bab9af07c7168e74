"""Finds the answer that a reply commits to. Each search is linear in the reply."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

_BRACE = re.compile(r"\\(?:boxed|fbox)(?: ?\{| (?P<bare>[^\s$]{1,40}))|\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<(/?)answer>")
# Not a Markdown heading, such as "#### 3. Checking".
_GSM8K = re.compile(r"####[ \t]{0,8}(?=[-$\\]{0,3}\d)(?!\d+\. )([^\n#]{1,80})\s{0,80}\Z")
_ANNOUNCED = re.compile(
    r"(?:(?P<final>final )?answer|correct (?:option|choice))\*{0,2}"
    r"(?: (?:is|(?:should|must|would) be)\b\*{0,2}:?| ?[:=]|(?=\n))[*\s]{0,8}",
    re.IGNORECASE,
)
_RETRACTION = re.compile(r"\b(?:wait|wrong|mistake|incorrect|actually|correction|instead|oops)\b", re.IGNORECASE)
_BEGINS_AS_AN_ANSWER = re.compile(
    r"[-\u2212\u221a$\\(\d]|[B-HJ-Z](?!\w)|[AI](?!\w| (?!(?:because|since|as|or|and|rather)\b)[a-z])|[a-z](?: ?=|\.?\Z)"
)
# Between two answers that are offered side by side, as opposed to one that corrects the other.
_JOINING = re.compile(
    r"(?:[\s,;$/*(){}-]|\\[][(), ]|\\(?:q?quad|text)"
    r"|\b(?:or|and|maybe|perhaps|possibly|\w(?:_\w)? ?=|(?<=\n)\d\d?\.))*",
    re.IGNORECASE,
)
_OR = re.compile(r"[\s$]*(?:[a-z]+,? )?[.,(]? ?or\b[^.]*", re.IGNORECASE)
_LONGEST_JOINING, _LONGEST_PROSE = 60, 1000


class Span(NamedTuple):
    start: int
    end: int
    text: str


class Answer(NamedTuple):
    texts: list[str]
    """More than one if the reply lists them side by side."""
    place: Literal["whole", "start", "end"] = "whole"
    """Where the answer stands in each text: it is all of a box, but only a part of prose."""


def final_answer(reply: str) -> Answer:
    """`reply` is without its reasoning."""
    inner = [_untagged(tag.text) for tag in side_by_side(reply, _tagged(reply))]
    if not inner:
        return _untagged(reply)
    return Answer(list(dict.fromkeys(text for answer in inner for text in answer.texts)), inner[-1].place)


def announced(text: str) -> str:
    """The sentence after the last "answer is", whatever it holds, or else all the text."""
    start = max((words.end() for words in _ANNOUNCED.finditer(text)), default=0)
    return re.split(r"\.\s|\n", text[start:].strip(), maxsplit=1)[0] if start else text


def side_by_side(text: str, spans: Sequence[Span], *, from_the_start: bool = False) -> list[Span]:
    """The last of the spans, or the first, with those that are listed together with it."""
    run: list[Span] = []
    for span in spans if from_the_start else reversed(spans):
        if run:
            before, after = sorted((run[-1], span))
            between = text[before.end : after.start]
            # A bracket that opens there holds a remark.
            is_listed = len(between) <= _LONGEST_JOINING and between.strip() != "(" and _JOINING.fullmatch(between)
            if not (is_listed or _OR.fullmatch(between[:_LONGEST_JOINING] + "." * (len(between) > _LONGEST_JOINING))):
                break
        run.append(span)
    return sorted(run)


def _untagged(reply: str) -> Answer:
    boxes = side_by_side(reply, _boxes(reply))
    rest = reply[boxes[-1].end :] if boxes else reply
    if closing := _GSM8K.search(rest):
        return Answer([closing[1]], "start")
    # A box wins over a later "the answer is", unless that says "final answer" or follows a retraction.
    retraction = _RETRACTION.search(rest)
    open_from = 0 if not boxes else retraction.start() if retraction else len(rest)
    starts = [words.end() for words in _ANNOUNCED.finditer(rest) if words["final"] or words.start() >= open_from]
    for start in reversed(starts):
        if _BEGINS_AS_AN_ANSWER.match(rest, start):
            return Answer([rest[start : start + _LONGEST_PROSE]], "start")
    if boxes:
        return Answer(list(dict.fromkeys(box.text.strip() for box in boxes)))
    return Answer([reply.rstrip()[-_LONGEST_PROSE:]], "end")


def _tagged(reply: str) -> list[Span]:
    found, opening = [], None
    for tag in _TAG.finditer(reply):
        if tag[1] and opening:
            found.append(Span(opening.start(), tag.end(), reply[opening.end() : tag.start()].strip()))
        opening = None if tag[1] else tag
    return found


def _boxes(reply: str) -> list[Span]:
    """The outermost boxes. An unclosed box counts as an empty answer, and cancels those before it."""
    found, opening, depth = [], None, 0
    for brace in _BRACE.finditer(reply):
        if brace["bare"]:
            found += [Span(*brace.span(), brace["bare"])] * (opening is None)
            continue
        if len(brace[0]) > 2 and not opening:
            opening, depth = brace, 0
        depth += 1 if brace[0] == "{" or len(brace[0]) > 2 else -(brace[0] == "}")
        if opening and not depth:
            text = reply[opening.end() : brace.start()]
            found += [Span(opening.start(), brace.end(), text)] * bool(text.strip())  # An empty box is no answer.
            opening = None
    return [Span(opening.start(), len(reply), "")] if opening else found
