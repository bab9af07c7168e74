"""The rewards that a recipe can name without a file."""

import json
import re
from collections.abc import Callable
from typing import Any, NoReturn

from grpo.rewards.final_answer import final_answer
from grpo.rewards.formulas import TooLarge
from grpo.rewards.math_equality import is_right
from grpo.rewards.numbers import numbers_in
from grpo.rewards.options import as_option, picked_options
from grpo.rewards.patterns import matcher
from grpo.rewards.reasoning import split_reply
from grpo.rewards.results import GAVE_UP
from grpo.rewards.reward_model import reward_model

VERSION = 2
"""Increase this whenever a built-in reward changes how it scores a reply."""

_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
_ABOUT_REASONING = re.compile("think|channel", re.IGNORECASE)


def exact(completion: str, answer: str, final: str | None = None) -> float:
    """The reply's final part is the answer, apart from white space and <answer> tags around it."""
    text = _final(completion, final).strip()
    return float(answer.strip() in (text, text.removeprefix("<answer>").removesuffix("</answer>").strip()))


def number(completion: str, answer: str, pick: str = "last", final: str | None = None) -> float:
    """The last (or first) number in the reply's final part has the answer's value."""
    if pick not in ("first", "last"):
        raise ValueError(f"`pick` is `first` or `last`, and not {pick!r}")
    expected = numbers_in(answer)
    if len(expected) != 1:
        raise ValueError(f"the answer {answer[:80]!r} is not one number")
    found = numbers_in(_final(completion, final))
    return float(bool(found) and found[0 if pick == "first" else -1] == expected[0])


def math(completion: str, answer: str, final: str | None = None) -> float:
    """The last answer that the reply commits to equals the answer as mathematics."""
    try:
        return float(is_right(_final(completion, final), answer))
    except TooLarge:
        return GAVE_UP


def choice(completion: str, answer: str, final: str | None = None) -> float:
    """The reply picks the answer's letter, and no other."""
    if not (expected := as_option(answer)):
        raise ValueError(f"the answer {answer[:80]!r} is not one letter. Write the option's letter, and not its index")
    return float(picked_options(final_answer(_final(completion, final))) == {expected})


def regex(pattern: str, whole: bool = False) -> Callable[..., float]:
    """The pattern is found in the reply's final part, or with `whole` is all of it. A dot also matches a line break.

    A pattern that names the marks around reasoning is tried on the whole reply.
    """
    if not isinstance(whole, bool):
        raise ValueError(f"`whole` is true or false, and not {whole!r}")
    matches, sees_reasoning = matcher(pattern, whole=whole), _ABOUT_REASONING.search(pattern)

    def reward(completion: str, final: str | None = None) -> float:
        text = completion if sees_reasoning else _final(completion, final)
        return float(matches(text.strip() if whole else text))

    return reward


def json_schema(schema: dict[str, Any] | bool = True) -> Callable[..., float]:
    """The reply's final part is JSON that the schema accepts, bare or in one code fence."""
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    validator = kind(schema, registry=Registry())  # An empty one, so that no `$ref` is fetched.

    def reward(completion: str, final: str | None = None) -> float:
        fenced = _FENCED.fullmatch(text := _final(completion, final).strip())
        try:
            return float(validator.is_valid(json.loads(fenced[1] if fenced else text, parse_constant=_no_json)))
        except (ValueError, RecursionError, OverflowError):
            return 0.0

    return reward


def overlong(buffer: int | None = None, limit: int | None = None) -> Callable[..., float]:
    """Falls from 0 to -1 over the last `buffer` tokens before `limit`. By default, the last fifth allowed."""
    if any(value is not None and (type(value) is not int or value < 1) for value in (buffer, limit)):
        raise ValueError("`buffer` and `limit` are numbers of tokens")

    def reward(completion: str, completion_ids: list[int], max_new_tokens: int) -> float:
        end = limit or max_new_tokens
        span = buffer or max(end // 5, 1)
        return max(min((end - span - len(completion_ids)) / span, 0.0), -1.0)

    return reward


def code(
    partial: bool = False,
    column: str | None = None,
    seconds: float = 5.0,
    megabytes: int = 1024,
    total_seconds: float = 80.0,
) -> Callable[..., dict[str, float]]:
    """The program in the reply's final part passes the row's tests. With `partial`, the share that it passes."""
    from grpo.rewards.grading import grade, program_in
    from grpo.rewards.row_tests import tests_in
    from grpo.sandbox.process import Limits
    from grpo.sandbox.programs import require_sandbox

    if not isinstance(partial, bool) or type(total_seconds) not in (int, float) or not total_seconds > 0:
        raise ValueError("`partial` is true or false, and `total_seconds` a number above 0")
    limits = Limits(seconds, megabytes)
    require_sandbox()

    def reward(completion: str, final: str | None = None, **row: Any) -> dict[str, float]:
        found = tests_in(row, column)
        program = program_in(_final(completion, final), found)
        return grade(program, found, limits, partial=partial, total_seconds=total_seconds)

    vars(reward)["longest_seconds"] = total_seconds + 2 * limits.wall_seconds  # One that is killed runs again.
    return reward


def _no_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _final(completion: str, final: str | None) -> str:
    """A run gives `final`, as only it knows whether the prompt has opened the reasoning."""
    return split_reply(completion).final if final is None else final


def environment(completion: str, environment_reward: float) -> float:
    """The sum of what the environment's steps gave."""
    return environment_reward


def agent(completion: str, environment_reward: float | None) -> float | None:
    """What the agent returned."""
    return environment_reward


NEED_ANSWER: dict[str, Callable[..., Any]] = {"exact": exact, "number": number, "math": math, "choice": choice}
BUILT_IN = NEED_ANSWER | {"regex": regex, "json": json_schema, "overlong": overlong, "environment": environment}
BUILT_IN |= {"agent": agent, "code": code, "reward_model": reward_model}
