"""Calls to workers, written as ordinary method calls so that the type checker sees them.

The flow cannot import the workers' classes, which need torch. So a call is a function such as
`lambda worker, rank: worker.train(step)`, and is run on a stand-in that only notes the method and its arguments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec

Arguments = ParamSpec("Arguments")

BUILD = "__init__"


class Invocation(NamedTuple):
    method: str
    arguments: tuple[Any, ...]


class _Recorder:
    def __getattr__(self, method: str) -> Callable[..., Invocation]:
        return lambda *arguments: Invocation(method, arguments)


def invocation(call: Callable[[Any, int], object], rank: int) -> Invocation:
    recorded = call(_Recorder(), rank)
    assert isinstance(recorded, Invocation)
    return recorded


def build(make: Callable[Arguments, object], *arguments: Arguments.args, **none: Arguments.kwargs) -> Invocation:
    """Has a new process make the object that all later calls go to."""
    return Invocation(BUILD, (make, *arguments))
