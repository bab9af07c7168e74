"""How much better than its group each completion did."""

import statistics
from collections.abc import Sequence

from grpo.algorithm.settings import Method

# Keeps rewards that differ only by rounding from being blown up to a full-sized signal.
_MIN_SPREAD = 1e-4


def advantages(
    rewards: Sequence[float | None], method: Method, batch_deviation: float | None = None
) -> list[float | None]:
    """A completion without a reward gets no advantage, and is left out of the baseline and the scale."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    # A reward minus the mean of the others is this multiple of the reward minus the mean of all.
    factor = len(given) / (len(given) - 1) if method.baseline == "leave_one_out" else 1.0
    if method.scale != "none":
        spread = deviation(given) if method.scale == "group" else batch_deviation
        assert spread is not None
        factor /= spread + _MIN_SPREAD
    mean = statistics.mean(given)
    return [None if reward is None else (reward - mean) * factor for reward in rewards]


def deviation(rewards: Sequence[float | None]) -> float:
    given = [reward for reward in rewards if reward is not None]
    return statistics.stdev(given) if len(given) > 1 else 0.0
