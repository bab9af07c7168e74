"""Finds the options of a multiple-choice question that an answer picks."""

import re

from grpo.rewards.final_answer import Answer, Span, side_by_side

_ONE_LETTER = re.compile(r"[\s(\[*$]{0,8}(?:\\(?:text|textbf|mathrm|mathbf)\{)?\(?([A-Za-z])[\s)\]}*$.]{0,8}")
# "A" and "I" are also words. Before a word in lower case they count only if no article or pronoun could stand there.
_OPTION = re.compile(
    r"\(([A-Za-z])\)|(?<![\w\\'-])([B-HJ-Z](?![\w'-])|(?<=ption )A\b|"
    r"[AI](?![\w'-]| (?!(?:is|or|and|because|since|as|rather)\b)[a-z]))",
    re.ASCII,
)
_LINE_OF_A_LIST = re.compile(r"(?:^[ *(-]{0,4}|(?<=\s)\(?(?=[A-Z]\)))([A-Z])[).:]\*{0,2}\s", re.MULTILINE)
_IS_DENIED = re.compile(r" is (?:wrong|incorrect|false|not)\b")
_IN_TURN = re.compile(r"(?:A[).:,]? ?B\b|\(A\),? ?\(B\))")


def as_option(text: str) -> str | None:
    """The letter in upper case, if `text` is a single letter and nothing else."""
    return found[1].upper() if (found := _ONE_LETTER.fullmatch(text)) else None


def picked_options(answer: Answer) -> set[str]:
    return {letter.upper() for text in answer.texts for letter in _picked(text, answer.place != "end")}


def _picked(text: str, is_at_the_start: bool) -> list[str]:
    first, _, rest = text.strip().partition("\n")
    if (alone := as_option(first)) and not as_option(rest.strip().partition("\n")[0]):
        return [alone]
    spans = [Span(*found.span(), found[1] or found[2]) for found in _OPTION.finditer(text)]
    spans = [s for s in spans if not (text.endswith("not ", 0, s.start) or _IS_DENIED.match(text, s.end))]
    lines = [*_LINE_OF_A_LIST.finditer(text)]
    opens_with_one = bool(lines) and lines[0].start() == 0
    if (opens_with_one and len(lines) > 1) or _IN_TURN.match(text):  # It goes through the options in turn.
        return [span.text for span in spans]
    # What follows the pick is the option's own text, or a reason.
    picked = side_by_side(text, spans, from_the_start=True) if is_at_the_start or opens_with_one else spans
    if len(picked) > 1 and text[picked[0].end - 1 : picked[1].start] == ") ":
        picked = picked[:1]
    return [span.text for span in picked]
