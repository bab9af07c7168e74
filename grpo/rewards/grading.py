"""Grades the program in a reply by a row's tests."""

import math
import re
import textwrap
from collections.abc import Sequence

from grpo.clock import awake
from grpo.rewards.row_tests import IoTest, Tests
from grpo.sandbox.process import Limits
from grpo.sandbox.programs import UnitTests, run, run_tests

_FENCE = re.compile(r"^( *)```([^\n`]*)$", re.MULTILINE)
_PYTHON = ("", "python", "python3", "py")
_TOLERANCE = 1e-6


def program_in(reply: str, tests: Tests) -> str:
    """The last block of Python that defines what the tests need or reads its input. Without fences, the whole reply."""
    fences = [*_FENCE.finditer(reply)]
    pairs = sorted(zip(fences[::2], fences[1::2], strict=False), key=lambda pair: bool(pair[0][2].strip()))
    blocks = [  # Those that are marked as Python come last, and so are looked at first.
        textwrap.dedent(code) if start[1] else code
        for start, end in pairs
        if start[2].strip().lower() in _PYTHON and (code := reply[start.end() + 1 : end.start()])
    ]
    if isinstance(tests, UnitTests):
        signs = [rf"\b(def|class) +({'|'.join(map(re.escape, tests.names))})\b", r"\b(def|class) "]
    else:
        signs = [r"\b(input|stdin|open)\b"]
    likely = (block for sign in (*signs, "") for block in reversed(blocks) if re.search(sign, block))
    return next(likely, reply)


def grade(program: str, tests: Tests, limits: Limits, *, partial: bool, total_seconds: float) -> dict[str, float]:
    if isinstance(tests, UnitTests):
        share, limit = run_tests(program, tests, limits)
    else:
        share, limit = _exchanges(program, tests, limits, partial, awake() + total_seconds)
    return {"score": share if partial else float(share == 1), "stopped": float(limit is not None)}


def _exchanges(
    program: str, tests: Sequence[IoTest], limits: Limits, goes_on: bool, deadline: float
) -> tuple[float, str | None]:
    """Each has a sandbox of its own, which the expected output never enters."""
    passed, limit = 0, None
    for test in tests:
        result = run(program, test.stdin, limits)
        passed += (is_right := not result.status and same_output(result.stdout, test.stdout))
        limit = result.limit or ("time" if awake() > deadline else None)
        if limit or not (is_right or goes_on):
            break
    return passed / len(tests), limit


def same_output(found: str, expected: str) -> bool:
    """Word by word, with yes and no in any case. Only where a decimal point is expected is a nearby number as good."""
    ours, theirs = found.split(), expected.split()
    return len(ours) == len(theirs) and all(map(_same_word, ours, theirs))


def _same_word(found: str, expected: str) -> bool:
    if expected.lower() in ("yes", "no"):
        return found.lower() == expected.lower()
    if found == expected or "." not in expected:
        return found == expected
    try:
        return math.isclose(float(found), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    except ValueError:
        return False
