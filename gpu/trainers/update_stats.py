"""A rank's running sums for the next update: loss, KL, clipped tokens, entropy and the loss divisor."""

from collections.abc import Callable

import torch

from gpu.trainers.protocol import Update
from gpu.workers.ranks import Ranks
from grpo.algorithm.objective import Objective


class UpdateStats:
    def __init__(self, device: torch.device, ranks: Ranks) -> None:
        self._device, self._ranks = device, ranks
        self.clear()

    def clear(self) -> None:
        self.sums, self.divisor, self._tokens = torch.zeros(4, device=self._device), 0.0, 0

    def count(self, objective: Objective) -> None:
        self.divisor += objective.divisor
        self._tokens += objective.tokens

    def close(self, step: Callable[[float], float]) -> Update:
        """`step` takes the divisor of all ranks together, and returns the gradient's norm."""
        own = torch.tensor([*self.sums.tolist(), self.divisor, self._tokens], dtype=torch.float64)
        loss, kl, clipped, entropy, divisor, tokens = self._ranks.total(own).tolist()
        self.clear()
        divisor = divisor or 1.0
        return Update(loss / divisor, kl / divisor, clipped / (tokens or 1), step(divisor), entropy / divisor)
