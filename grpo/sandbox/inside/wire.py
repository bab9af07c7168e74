"""Values on their way between a program and its tests, as lines of JSON.

Only plain data arrives as a value. So nothing that the program defines, such as an `__eq__`, runs beside the tests.
"""

import json
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)}
_EXACT_NUMBERS = {"Fraction": "fractions", "Decimal": "decimal"}


class Wire:
    def __init__(
        self, pipes: Sequence[int], refer: Callable[[Any], list[Any]], look_up: Callable[[str, Any], Any]
    ) -> None:
        """`refer` gives a tag and a content for what is no plain data, and `look_up` takes those of the other side."""
        self._incoming, self._outgoing = os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")
        self._refer, self._look_up = refer, look_up

    def send(self, value: Any) -> None:
        self._outgoing.write(json.dumps(self._encoded(value)).encode() + b"\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        """Raises `ValueError` at the end of the pipe."""
        return self._decoded(json.loads(self._incoming.readline()))

    def _encoded(self, value: Any) -> Any:
        kind = type(value)
        if value is None or issubclass(kind, int | float | str):
            return value
        if kind.__module__ == "numpy" and hasattr(value, "shape"):
            return ["array", self._encoded(value.tolist())] if value.shape else self._encoded(value.item())
        if issubclass(kind, dict):
            return ["dict", [[self._encoded(key), self._encoded(item)] for key, item in value.items()]]
        for name, container in _CONTAINERS.items():
            if issubclass(kind, container):
                return [name, [*map(self._encoded, value)]]
        if issubclass(kind, bytes | bytearray):
            return ["bytes", value.hex()]
        if issubclass(kind, complex) or _EXACT_NUMBERS.get(kind.__name__) == kind.__module__:
            return ["complex" if issubclass(kind, complex) else kind.__name__, str(value)]
        return self._refer(value)

    def _decoded(self, sent: Any) -> Any:
        if not isinstance(sent, list):
            return sent
        tag, content = sent
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](map(self._decoded, content))
        if tag == "dict":
            return {self._decoded(key): self._decoded(item) for key, item in content}
        if tag == "array":
            return __import__("numpy").array(self._decoded(content))
        if tag in ("bytes", "complex"):
            return bytes.fromhex(content) if tag == "bytes" else complex(content)
        if tag in _EXACT_NUMBERS:
            return getattr(__import__(_EXACT_NUMBERS[tag]), tag)(content)
        return self._look_up(tag, content)
