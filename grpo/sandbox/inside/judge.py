"""Runs the tests, in which the program's names stand for calls to its sandbox.

It reports the number of tests, and then a line for each. `broken` and a reason is for tests that cannot judge.
"""

import builtins
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .script import new_module
from .wire import Wire

_USUAL_IMPORTS = {"np": "numpy", "numpy": "numpy", "pytest": "pytest"}


class _Unusable(BaseException):
    """The program has ended, or does not answer as it must. A test that expects an exception does not catch this."""


class _Program:
    def __init__(self, pipes: Sequence[int]) -> None:
        self._wire, self._objects = Wire(pipes, self._refer, self._look_up), dict[int, Any]()
        self.module = self._look_up("object", 0)
        self.is_unusable = self.was_used = False

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            self._wire.send((operation, arguments, keywords))
            error, result, changed = self._wire.receive()
            raised = error and getattr(builtins, error)
            if error and not (isinstance(raised, type) and issubclass(raised, Exception)):
                raise TypeError(error)
            # Only a function that returns nothing is judged by what it has done to its arguments.
            for ours, theirs in zip(arguments, changed if result is None else (), strict=False):
                _update(ours, theirs)
        except Exception:
            self.is_unusable = True
            raise _Unusable from None
        self.was_used |= operation != "getattr" or type(result) is not _Remote
        if raised is StopIteration and operation != "next":  # It would end a test's loop early, and without a fault.
            raise RuntimeError(error)
        if raised:
            raise raised.__new__(raised, *result)
        return result

    def _refer(self, value: Any) -> list[Any]:
        if type(value) is _Remote:
            return ["object", vars(value)["_place"]]
        return ["pickle", __import__("cloudpickle").dumps(value).hex()]

    def _look_up(self, tag: str, place: int) -> Any:
        return self._objects.setdefault(int(place), _Remote(self, int(place)))


class _Remote:
    """One of the program's own objects. It is equal only to itself, and has no arithmetic."""

    def __init__(self, program: _Program, place: int) -> None:
        vars(self).update(_ask=program.ask, _place=place)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":  # Such as numpy's hooks into comparisons.
            raise AttributeError(name)
        return self._ask("getattr", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._ask("setattr", self, name, value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._ask("call", self, *arguments, **keywords)

    def __getitem__(self, key: Any) -> Any:
        return self._ask("getitem", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._ask("setitem", self, key, value)

    def __iter__(self) -> Iterator[Any]:
        items = self._ask("iter", self)
        with suppress(StopIteration):
            while True:
                yield self._ask("next", items)

    def __next__(self) -> Any:
        return self._ask("next", self)

    def __instancecheck__(self, value: Any) -> bool:
        return type(value) is _Remote and bool(self._ask("isinstance", value, self))

    def __len__(self) -> int:
        return int(self._ask("len", self))

    def __bool__(self) -> bool:
        return bool(self._ask("bool", self))

    def __str__(self) -> str:
        return str(self._ask("str", self))


def _update(ours: Any, theirs: Any) -> None:
    if isinstance(ours, list):
        ours[:] = theirs
    elif isinstance(ours, dict | set):
        ours.clear()
        ours.update(theirs)


class _Names(dict[str, Any]):
    """Python's built-ins, then its modules, and only then the program's names. So it cannot redefine `abs`."""

    program: _Program

    def __missing__(self, name: str) -> Any:
        if name in sys.stdlib_module_names or name in _USUAL_IMPORTS:
            return __import__(_USUAL_IMPORTS.get(name, name))
        return getattr(self.program.module, name)


def judge(
    tests: Sequence[str], setup: str, stub: str, required: Sequence[str], entry_point: str | None, pipes: Sequence[int]
) -> None:
    report, program = os.fdopen(os.dup(1), "w", buffering=1), _Program(pipes)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    names, sys.modules["solution"] = vars(new_module("tests", setup + "".join(tests))), program.module
    names["__builtins__"] = fallback = _Names(vars(builtins))
    fallback.program = program
    try:
        exec(compile(stub, "stub.py", "exec"), names)
        prepared, *compiled = (compile(code, "tests.py", "exec") for code in (setup, *tests))
        names |= {name: partial(_called, program, name) for name in required}
        cases = [case for code in compiled for case in _cases(code, names, entry_point)]
    except Exception as error:
        print(f"broken its tests cannot be read: {error!r}", file=report)
        return
    print(len(cases), file=report)
    with suppress(_Unusable):
        names |= {name: getattr(program.module, name) for name in required if hasattr(program.module, name)}
    # Looking for a name is no use of it, unless it is a plain value that the tests can judge by themselves.
    program.was_used, verdicts = any(type(names[name]) not in (_Remote, partial) for name in required), []
    if (of_setup := _verdict(partial(exec, prepared, names), program)) != "passed":
        print(of_setup, file=report)
        return
    for case in cases:
        verdicts.append(_verdict(case, program))
        print(verdicts[-1], file=report)
    if "passed" in verdicts and not program.was_used:
        print("broken its tests pass without using the program", file=report)


def _called(program: _Program, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """For a name that the program lacks, and that must not be found among the built-ins or in the stub either."""
    return getattr(program.module, name)(*arguments, **keywords)


def _cases(code: Any, names: dict[str, Any], entry_point: str | None) -> list[Callable[[], None]]:
    """One for each `test_` function that the code defines, or else one for all of it."""
    defined = [constant.co_name for constant in code.co_consts if hasattr(constant, "co_name")]

    def case(function: str | None) -> None:
        names["__name__"] = "tests" if function else "__main__"
        exec(code, names)
        if function:
            names[function](*[names[entry_point]] if entry_point and names[function].__code__.co_argcount else [])

    if functions := [name for name in defined if name.lower().startswith("test")]:
        return [partial(case, name) for name in functions]
    return [partial(case, "check" if "check" in defined and entry_point else None)]


def _verdict(case: Callable[[], None], program: _Program) -> str:
    try:
        case()
    except ModuleNotFoundError as error:  # One that the program has raised comes without a name.
        return f"broken its tests cannot run: {error!r}" if error.name else "failed"
    except BaseException:
        return "failed"
    return "failed" if program.is_unusable else "passed"
