"""Holds the program under test, and does with it what the tests ask. It never sees them, nor what they expect."""

import builtins
import operator
import os
from collections.abc import Sequence
from typing import Any

from .script import FILE, new_module
from .wire import Wire


def serve(source: str, stub: str, pipes: Sequence[int]) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # Not as __main__, so that an example under that condition does not run.
    held: list[Any] = [new_module("solution", source)]
    is_a_body = source.lstrip("\n")[:1].isspace()
    for part in [stub + source] if is_a_body else [stub, source]:
        exec(compile(part, FILE, "exec"), vars(held[0]))

    def refer(value: Any) -> list[Any]:
        place = next((at for at, other in enumerate(held) if other is value), len(held))
        held[place : place + 1] = [value]
        return ["object", place]

    def look_up(tag: str, content: Any) -> Any:
        return held[content] if tag == "object" else __import__("pickle").loads(bytes.fromhex(content))

    wire = Wire(pipes, refer, look_up)
    while True:
        try:
            operation, arguments, keywords = wire.receive()
        except ValueError:
            return
        try:
            result = (getattr(builtins, operation, None) or getattr(operator, operation))(*arguments, **keywords)
            wire.send((None, result, arguments if result is None else ()))
        except Exception as error:
            built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            wire.send((built_in.__name__, error.args, ()))
