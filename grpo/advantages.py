"""How much better than its group each completion did."""

import statistics
from collections.abc import Sequence

# Keeps rewards that differ only by rounding from being blown up to a full-sized signal.
_MIN_SPREAD = 1e-4


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """A missing reward has no advantage, and no say in the others'."""
    given = [reward for reward in rewards if reward is not None]
    if len(set(given)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    mean, spread = statistics.mean(given), statistics.stdev(given) + _MIN_SPREAD
    return [None if reward is None else (reward - mean) / spread for reward in rewards]
