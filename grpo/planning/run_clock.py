"""How much of `recovery.timeouts.run` is left."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from grpo.clock import awake
from grpo.errors import TimeSpent
from grpo.units import duration


class RunClock:
    def __init__(self, limit: float | None) -> None:
        self._limit = limit or math.inf
        self._end = awake() + self._limit

    def seconds_left(self) -> float:
        return self._end - awake()

    def require_time(self) -> None:
        if self.seconds_left() <= 0:
            raise TimeSpent(f"The run has used up its {duration(self._limit)}, not counting any wait for nodes.")

    @contextmanager
    def stopped(self) -> Iterator[None]:
        left = self.seconds_left()
        try:
            yield
        finally:
            self._end = awake() + left
