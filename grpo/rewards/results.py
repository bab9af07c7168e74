"""Makes sense of what a reward function returns or raises. This runs in each reward process."""

import copy
import itertools
import math
import reprlib
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

from grpo.config.redaction import scrubbed
from grpo.config.user_code import without_secrets


class _GaveUp(float):
    """A score of zero that can be recognised with `is`."""


_ANSWER_KEYS = ("extracted", "pred")  # The second is verl's.
GAVE_UP = _GaveUp()
"""What a built-in reward gives an answer that is too large to judge."""


@dataclass(frozen=True)
class RewardResult:
    score: float | None
    details: dict[str, float]
    """Further numbers that the function reported."""
    answer: str | None = None
    """What it has read as the reply's answer, if it says."""


@dataclass(frozen=True)
class Failure:
    kind: Literal["error", "wrong type", "timeout", "crash"]
    what_happened: str
    trace: str = ""


Outcome = list[RewardResult] | Failure
Logged = dict[str, list[Any]]
"""All that a call has given to `log_metric`, by name."""


def with_log_hooks(arguments: dict[str, Any], count: int | None) -> tuple[dict[str, Any], Logged]:
    """Makes a group's arguments what TRL's are. Also returns where `log_metric` puts its numbers."""
    logged: Logged = defaultdict(list)
    hooks = {"log_metric": lambda name, value: logged[name].append(value), "log_extra": lambda column, values: None}
    for name, value in arguments.items() if count is not None else ():
        if name in hooks:
            arguments[name] = hooks[name]
        elif isinstance(value, list):  # They arrive sharing one row, which the function may write into.
            arguments[name] = [*map(copy.deepcopy, value)]
    return arguments, logged


def outcome_of(returned: Any, count: int | None, logged: Logged) -> Outcome:
    """`count` is how many scores are due in a list, or None for a single one."""
    values = [returned]
    if count is not None:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        values = list(itertools.islice(values, count + 1)) if isinstance(values, Iterator) else values
        if not isinstance(values, list | tuple) or len(values) != count:
            return Failure("wrong type", f"returned {reprlib.repr(returned)}, which is no list of {count} scores")
    numbers = {name: [n for n in map(_number, given) if n is not None] for name, given in logged.items()}
    means, results = {name: sum(given) / len(given) for name, given in numbers.items() if given}, []
    for value in values:
        is_report = isinstance(value, Mapping) and "score" in value
        score, reported = (value["score"], dict(value)) if is_report else (value, {})
        number, reported = _number(score), reported | ({"gave_up": 1} if score is GAVE_UP else {})
        if score is not None and (number is None or not math.isfinite(number)):
            what = f"returned {reprlib.repr(value)}, which is neither a finite number, None, nor a dict with `score`"
            return Failure("wrong type" if number is None else "error", what)
        details = {scrubbed(str(k), ()): _number(item) for k, item in {**means, **reported}.items() if k != "score"}
        finite = {key: n for key, n in details.items() if n is not None and math.isfinite(n)}
        answers = (
            "" if reported[key] is None else scrubbed(str(reported[key]), ()) for key in _ANSWER_KEYS if key in reported
        )
        results.append(RewardResult(number, finite, next(answers, None)))
    return results


def failure_of(error: BaseException) -> Failure:
    own_frames = error.__traceback__ and error.__traceback__.tb_next
    trace = "".join(traceback.format_exception(type(error), error, own_frames))
    return Failure("error", without_secrets(f"raised {type(error).__name__}: {error}"), without_secrets(trace))


def _number(value: Any) -> float | None:
    try:
        return float(value) if isinstance(value, SupportsFloat) and not isinstance(value, str) else None
    except (TypeError, ValueError, OverflowError, RuntimeError):  # Such as a tensor with several values.
        return None
