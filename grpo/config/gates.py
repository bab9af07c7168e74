"""Limits on a run's metrics, for a recipe's `stop_if` and a suite's cases. They are data, and never code."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from grpo.config.settings import Settings, Text, refuse_clashes
from grpo.errors import suggestion

Lines = Sequence[Mapping[str, Any]]

LEAST_NIGHTS = 3
NIGHTS_A_LEVEL = 10
# Metrics that may first appear many steps into a run, so their absence is not taken for a typo.
_LATE_METRICS = ("time/checkpoint", "logprob_error/fresh")
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}


class Gate(Settings):
    metric: Text
    """A key of `metrics.jsonl`."""
    of: Literal["first", "last", "mean", "median", "min", "max"] = "last"
    """What is taken of its values."""
    steps: Annotated[list[int], Field(min_length=2, max_length=2)] | None = None
    """The first and last step to look at. -1 is the latest, so `[-5, -1]` is the last five. Unset: all."""
    min: float | None = None
    """The gate fails below this."""
    max: float | None = None
    """The gate fails above this."""

    @model_validator(mode="after")
    def _can_pass_and_can_fail(self) -> Self:
        first, last = self.steps or (0, -1)
        clashes = {
            "a gate needs a limit, such as `min` or `max`": not self._has_limit(),
            "`min` is above `max`": self.min is not None and self.max is not None and self.min > self.max,
            "`steps` ends before it begins": first > last if (first < 0) == (last < 0) else first < 0,
        }
        refuse_clashes(clashes)
        return self

    def _has_limit(self) -> bool:
        return self.min is not None or self.max is not None

    @property
    def label(self) -> str:
        return f"{self.of} of {self.metric}" + (" over steps {} to {}".format(*self.steps) if self.steps else "")

    @property
    def steps_needed(self) -> int:
        """How many steps must have run before the window in `steps` is full."""
        first, last = self.steps or (0, -1)
        return last if last >= 0 else first - last - 1 if first >= 0 else -first

    def value(self, lines: Lines) -> float | None:
        """None if the window has no such metric."""
        if not lines:
            return None
        first, last = (step + (lines[-1]["step"] + 1) * (step < 0) for step in self.steps or (0, -1))
        found = [line.get(self.metric) for line in lines if first <= line["step"] <= last]
        values = [float(value) for value in found if isinstance(value, int | float)]
        if not all(map(math.isfinite, values)):
            return math.nan
        return _SUMMARIES[self.of](values) if values else None

    def breach(self, lines: Lines) -> str | None:
        value = self.value(lines)
        if value is None:
            known = {key for line in lines for key in line}
            return f"{self.label} is absent.{'' if self.metric in known else suggestion(self.metric, known)}"
        if lines[-1]["step"] < self.steps_needed:
            return f"{self.label} needs {self.steps_needed} steps, and there are {lines[-1]['step']}."
        return self._outside(value, self.min, self.max)

    def _outside(self, value: float, low: float | None, high: float | None) -> str | None:
        if math.isnan(value):
            return f"{self.label} is not finite."
        if low is not None and value < low:
            return f"{self.label} is {value:.6g}, below the limit of {low:.6g}."
        if high is not None and value > high:
            return f"{self.label} is {value:.6g}, above the limit of {high:.6g}."
        return None


class NightlyGate(Gate):
    max_rise: Annotated[float, Field(ge=0, le=2)] | None = None
    """The fraction by which the value may exceed its median on good nights."""
    max_fall: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction by which the value may fall short of that median."""

    @property
    def is_relative(self) -> bool:
        return self.max_rise is not None or self.max_fall is not None

    def _has_limit(self) -> bool:
        return super()._has_limit() or self.is_relative

    def drift(self, value: float, earlier: Sequence[float]) -> str | None:
        """Compares with the median of the latest nights, and of the first nights too, to catch a slow drift."""
        if not self.is_relative or len(earlier) < LEAST_NIGHTS:
            return None
        levels = [statistics.median(earlier[:NIGHTS_A_LEVEL]), statistics.median(earlier[-NIGHTS_A_LEVEL:])]
        lowest, highest = min(levels), max(levels)
        low = None if self.max_fall is None else highest - abs(highest) * self.max_fall
        high = None if self.max_rise is None else lowest + abs(lowest) * self.max_rise
        if found := self._outside(value, low, high):
            return f"{found} Good nights had {highest if low is not None and value < low else lowest:.6g}."
        return None


def reason_to_stop(gates: Sequence[Gate], lines: Lines) -> str | None:
    """A gate waits for its window to fill, and for a metric that only some steps have."""
    trained = [line for line in lines if line["step"] and not line.get("skipped")]
    for gate in gates if trained else ():
        is_known = gate.metric in _LATE_METRICS or any(gate.metric in line for line in lines)
        # Step 0 is the base model's, which no training can have spoiled.
        judged = lines if gate.steps and gate.steps[0] == 0 else trained
        is_due = judged[-1]["step"] >= gate.steps_needed and gate.value(judged) is not None
        if (is_due or not is_known) and (breach := gate.breach(judged)):
            return breach
    return None
