"""The built-in rewards, to try them or to call them from your own. They can also be given in `rewards`."""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from grpoflow._internals import internal

Function = TypeVar("Function", bound=Callable[..., object])
_ENTRIES: WeakKeyDictionary[object, dict[str, Any]] = WeakKeyDictionary()


def _built_in(function: Function, name: str | None = None, **args: Any) -> Function:
    """Marks it with its entry in a recipe."""
    _ENTRIES[function] = {"name": name, "args": args} if name else {"name": function.__name__}
    return function


def recipe_entry(value: object) -> dict[str, Any] | None:
    """How a recipe names that function, if it is one of these."""
    return _ENTRIES.get(value) if isinstance(value, FunctionType) else None


@_built_in
def exact(completion: str, answer: object) -> float:
    """1 if the reply's final part is the answer."""
    return float(_rewards().exact(completion, str(answer)))


@_built_in
def number(completion: str, answer: object, pick: str = "last") -> float:
    """1 if its last number, or its first, has the answer's value."""
    return float(_rewards().number(completion, str(answer), pick))


@_built_in
def math(completion: str, answer: object) -> float:
    """1 if the answer that it commits to equals the answer as mathematics."""
    return float(_rewards().math(completion, str(answer)))


@_built_in
def choice(completion: str, answer: object) -> float:
    """1 if it picks the answer's letter, and no other."""
    return float(_rewards().choice(completion, str(answer)))


def regex(pattern: str, whole: bool = False) -> Callable[[str], float]:
    """A reward of 1 if the pattern is found in the reply's final part, or with `whole` is all of it."""
    return _built_in(_rewards().regex(pattern, whole), "regex", pattern=pattern, whole=whole)


def json(schema: dict[str, Any] | bool = True) -> Callable[[str], float]:
    """A reward of 1 if the reply's final part is JSON that the schema accepts."""
    return _built_in(_rewards().json_schema(schema), "json", schema=schema)


def overlong(buffer: int | None = None, limit: int | None = None) -> Callable[[str, list[int], int], float]:
    """A penalty from `completion`, `completion_ids` and `max_new_tokens`, for a reply that nears its limit."""
    return _built_in(_rewards().overlong(buffer, limit), "overlong", buffer=buffer, limit=limit)


def code(
    partial: bool = False,
    column: str | None = None,
    seconds: float = 5.0,
    megabytes: int = 1024,
    total_seconds: float = 80.0,
) -> Callable[..., dict[str, float]]:
    """A reward from `completion` and a row's columns, whose `score` is 1 if the reply's program passes its tests."""
    args = {"partial": partial, "column": column, "seconds": seconds, "megabytes": megabytes}
    args |= {"total_seconds": total_seconds}
    reward: Callable[..., dict[str, float]] = _rewards().code(**args)
    return _built_in(reward, "code", **args)


def reward_model(model: str, revision: str | None = None, label: str | None = None) -> Callable[..., float]:
    """A reward from `completion`, `messages` and `transcript`: what a sequence classifier gives the conversation."""
    reward: Callable[..., float] = _rewards().reward_model(model, revision, label)
    return _built_in(reward, "reward_model", model=model, revision=revision, label=label)


def _rewards() -> ModuleType:
    return internal("grpo.rewards.built_in")
