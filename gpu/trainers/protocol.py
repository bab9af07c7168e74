"""What every trainer backend offers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from checkpoints.saving import Snapshot
from gpu.models.routers import Routers
from gpu.workers.ranks import Ranks
from grpo.algorithm.rollouts import Completion, Group

Logprobs = Mapping[Completion, np.ndarray]


@dataclass(frozen=True)
class Update:
    loss: float
    kl: float
    clip_fraction: float
    grad_norm: float
    """Before clipping."""
    entropy: float
    """0 unless the loss needs it."""


class Trainer(Protocol):
    """One rank. All ranks call each method together, each with the groups of its data-parallel replica."""

    ranks: Ranks
    speaks_for_its_copy: bool
    """True on one rank of each replica: the one whose log-probabilities are compared with the generator's."""
    microbatch_tokens: int
    routers: Routers | None
    """With `rollout.router_replay`."""
    described: dict[str, torch.Tensor]
    """What `weights` yields, on the meta device."""
    settings: dict[str, Any]
    """The backend's resolved settings."""

    def logprobs(self, groups: Sequence[Group]) -> Logprobs:
        """Log-probabilities of all completions under the current weights, on the ranks that need them as `old`."""

    def accumulate(self, groups: Sequence[Group], old: Logprobs | None = None) -> Logprobs:
        """Accumulates the groups' gradient. Returns the log-probabilities from those forward passes."""

    def apply(self, lr: float) -> Update:
        """Normalises what was accumulated, and updates the weights."""

    def discard(self) -> None:
        """Forgets what was accumulated, and frees the device's memory for the generator."""

    def weights(self, only: Collection[str] | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields unsharded weights in the compute dtype, named as in the base model's files. `only` is a hint."""

    def snapshot(self) -> Snapshot: ...

    def restore(self, checkpoint: Path) -> None: ...
