"""Finds the answer that a reply commits to. Each search is linear in the reply."""

import re
from typing import NamedTuple

_BRACE = re.compile(r"\\(?:boxed|fbox) ?\{|\\.|[{}]", re.DOTALL)
_TAG = re.compile(r"<(/?)answer>")
_GSM8K = re.compile(r"####[ \t]*(?=[-$\\]{0,3}\d)([^\n#]{1,80})\s*\Z")
_ANNOUNCED = re.compile(r"(?P<final>final )?answer\**(?: is\b\**:?| ?[:=])[*\s]{0,8}", re.IGNORECASE)
_REST_OF_THE_SENTENCE = re.compile(r"\$\$[^$]+\$\$|\\\[.{1,2000}?\\\]|.{1,2000}?(?=\.\**(?:\s|\Z)|\n|\Z)", re.DOTALL)
_BEGINS_AS_AN_ANSWER = re.compile(r"[-\u2212$\\(\d]|[A-Z](?!\w| [a-z])")
# Between two answers that are offered side by side, as opposed to one that corrects the other.
_JOINING = re.compile(r"(?:[\s,;$/*]|\\[][(), ]|\\q?quad|\b(?:or|and|maybe|perhaps|possibly|\w ?=))*", re.IGNORECASE)
_LONGEST_JOINING = 60


class _Marked(NamedTuple):
    start: int
    end: int
    text: str


class Answer(NamedTuple):
    texts: list[str]
    """More than one if the reply lists them side by side."""
    is_prose: bool = False
    """It is a sentence, or all that the reply ends on, which holds the answer somewhere."""


def final_answer(reply: str) -> Answer:
    """`reply` is without its reasoning."""
    if tagged := _last_run(reply, _tagged(reply)):
        inner = [_untagged(mark.text) for mark in tagged]
        is_prose = all(answer.is_prose for answer in inner)
        return Answer(list(dict.fromkeys(text for answer in inner for text in answer.texts)), is_prose)
    return _untagged(reply)


def _untagged(reply: str) -> Answer:
    boxes = _last_run(reply, _boxes(reply))
    rest = reply[boxes[-1].end :] if boxes else reply
    if closing := _GSM8K.search(rest):
        return Answer([closing[1]], is_prose=True)
    # A box outranks a remark on "the answer" that follows it, but not a later "final answer".
    for words in [words for words in _ANNOUNCED.finditer(rest) if words["final"] or not boxes][-1:]:
        if _BEGINS_AS_AN_ANSWER.match(rest, words.end()) or not boxes:
            sentence = _REST_OF_THE_SENTENCE.match(rest, words.end())
            return Answer([sentence[0] if sentence else ""], is_prose=True)
    return Answer(list(dict.fromkeys(box.text.strip() for box in boxes))) if boxes else Answer([reply], is_prose=True)


def _tagged(reply: str) -> list[_Marked]:
    found, opening = [], None
    for tag in _TAG.finditer(reply):
        if tag[1] and opening:
            found.append(_Marked(opening.start(), tag.end(), reply[opening.end() : tag.start()].strip()))
        opening = None if tag[1] else tag
    return found


def _boxes(reply: str) -> list[_Marked]:
    """The outermost ones. One that is never closed holds no answer, and takes back those before it."""
    found, opening, depth = [], None, 0
    for brace in _BRACE.finditer(reply):
        if len(brace[0]) > 2 and not opening:
            opening, depth = brace, 0
        depth += 1 if brace[0] == "{" or len(brace[0]) > 2 else -(brace[0] == "}")
        if opening and not depth:
            found.append(_Marked(opening.start(), brace.end(), reply[opening.end() : brace.start()]))
            opening = None
    return [_Marked(opening.start(), len(reply), "")] if opening else found


def _last_run(reply: str, marks: list[_Marked]) -> list[_Marked]:
    first = len(marks) - 1
    while first > 0:
        between = reply[marks[first - 1].end : marks[first].start]
        if len(between) > _LONGEST_JOINING or not _JOINING.fullmatch(between):
            break
        first -= 1
    return marks[max(first, 0) :]
