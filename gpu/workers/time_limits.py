"""How long a call to a worker may take, on a laptop and on a large model alike."""

from collections.abc import Hashable
from typing import Literal

from grpo.config.recipe import Timeouts

Limit = Literal["start", "generate", "score", "train", "refit", "checkpoint"]

_FIRST_CALL_SECONDS = 7200.0
_LEAST_SECONDS = 600.0
_SLOWDOWN = 20
# How long these took before says nothing: a save may be done by the time that it is waited for, or just begun.
_UNPREDICTABLE = ("start", "checkpoint")


class TimeLimits:
    def __init__(self, settings: Timeouts) -> None:
        self._settings = settings
        self._learned: dict[Hashable, float] = {"abort": _LEAST_SECONDS}
        self._overran: set[Hashable] = set()

    def seconds(self, limit: Limit, kind: Hashable) -> float:
        if chosen := getattr(self._settings, limit):
            return float(chosen)
        if limit in _UNPREDICTABLE or kind not in self._learned:
            return _FIRST_CALL_SECONDS
        return max(self._learned[kind], _FIRST_CALL_SECONDS) if kind in self._overran else self._learned[kind]

    def finished(self, kind: Hashable, seconds: float, *, is_whole: bool = True) -> None:
        if is_whole or kind in self._learned:
            self._learned[kind] = max(self._learned.get(kind, _LEAST_SECONDS), _SLOWDOWN * seconds)
        self._overran.discard(kind)

    def overran_again(self, kind: Hashable) -> bool:
        """Records an overrun. The next call gets a generous limit, and one that overruns that too will never end."""
        again = kind in self._overran
        self._overran.add(kind)
        return again
