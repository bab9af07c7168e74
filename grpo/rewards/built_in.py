"""The rewards that a recipe can name without a file."""

import functools
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NoReturn

# A minus sign counts unless it joins two things, as in "10-12". A comma counts only as a thousands separator.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)
_MARKED_NUMBER = re.compile(rf"####[ \t]*\$?({_NUMBER.pattern})\.?\s*\Z", re.ASCII)
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


def exact(completion: str, answer: str) -> float:
    """The completion is the answer, apart from white space around it."""
    return float(completion.strip() == answer.strip())


def number(completion: str, answer: str, pick: str = "last") -> float:
    """The completion's last (or first) number has the answer's value."""
    if pick not in ("first", "last"):
        raise ValueError(f"`pick` is `first` or `last`, and not {pick!r}")
    expected = _numbers(_written_out(answer))
    if len(expected) != 1:
        raise ValueError(f"the answer {answer[:80]!r} is not one number")
    found = _numbers(completion)
    return float(bool(found) and found[0 if pick == "first" else -1] == expected[0])


def math(completion: str, answer: str) -> float | None:
    """The completion's final answer equals the answer as mathematics. None if math-verify cannot read the answer."""
    from math_verify import parse, verify

    expected = _parsed_answer(answer)
    if not expected:
        return None
    # math-verify does not know GSM8K's closing `#### 72`, and would take the text between two prices for a formula.
    marked = _MARKED_NUMBER.search(completion)
    return float(verify(expected, parse(f"${_numbers(marked[1])[0]:f}$" if marked else completion)))


def regex(pattern: str, whole: bool = False) -> Callable[..., float]:
    """The pattern is found in the completion, or with `whole` is all of it. A dot also matches a line break."""
    if not isinstance(whole, bool):
        raise ValueError(f"`whole` is true or false, and not {whole!r}")
    compiled = re.compile(pattern, re.DOTALL)
    return lambda completion: float(
        bool(compiled.fullmatch(completion.strip()) if whole else compiled.search(completion))
    )


def json_schema(schema: dict[str, Any] | bool = True) -> Callable[..., float]:
    """The completion is JSON that the schema accepts, bare or in one code fence."""
    import jsonschema
    from referencing import Registry

    kind = jsonschema.validators.validator_for(schema)
    kind.check_schema(schema)
    validator = kind(schema, registry=Registry())  # An empty one, so that no `$ref` is fetched.

    def reward(completion: str) -> float:
        fenced = _FENCED.fullmatch(completion.strip())
        try:
            return float(validator.is_valid(json.loads(fenced[1] if fenced else completion, parse_constant=_no_json)))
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


def _no_json(constant: str) -> NoReturn:
    raise ValueError(constant)


@functools.lru_cache(maxsize=64)
def _parsed_answer(answer: str) -> list[Any]:
    from math_verify import parse

    if _NUMBER.fullmatch((answer := _written_out(answer)).strip()):
        answer = f"{_numbers(answer)[0]:f}"
    is_delimited = "\\boxed" in answer or answer.replace("\\$", "").count("$") >= 2
    return list(parse(answer if is_delimited else f"${answer}$", fallback_mode="no_fallback"))


def _written_out(answer: str) -> str:
    """Programs write 0.00001 as 1e-05, in which math-verify would see Euler's number."""
    return f"{Decimal(answer):f}" if re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}", answer, re.ASCII) else answer


def _numbers(text: str) -> list[Decimal]:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return [Decimal(digits.replace(",", "").replace("$", "")) for digits in found]


def environment(completion: str, environment_reward: float) -> float:
    """The sum of what the environment's steps gave."""
    return environment_reward


NEED_ANSWER: dict[str, Callable[..., Any]] = {"exact": exact, "number": number, "math": math}
BUILT_IN = NEED_ANSWER | {"regex": regex, "json": json_schema, "overlong": overlong, "environment": environment}
