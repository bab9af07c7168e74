"""What every generator backend offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from grpo.algorithm.rollouts import Sampling
from grpo.data.images.processor import Pixels

SampleId = tuple[int, int]
"""The number of a group among those that an engine has taken, and that of a completion in the group."""


@dataclass(frozen=True)
class Request:
    prompt_ids: np.ndarray
    seed: int
    """Completion `i` uses this plus `i`."""
    pixels: Pixels | None = None
    limit: int | None = None
    """Of new tokens, where that is below the sampling's."""


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    logprobs: np.ndarray


class Stream(Protocol):
    """Takes requests while it works on others."""

    patience: float
    """Seconds that it is worth waiting for a request before `advance`."""

    @property
    def is_busy(self) -> bool: ...

    def add(self, request: Request, sample_ids: Sequence[SampleId]) -> None:
        """Draws one sample for each id."""

    def advance(self) -> dict[SampleId, Sample]:
        """Does some of the work, and gives the samples that this has finished."""


class Generator(Protocol):
    def stream(self, sampling: Sampling, stop_ids: frozenset[int]) -> Stream: ...

    def sleep(self) -> None:
        """Leaves the device to the trainer. The weights may be lost until the next refit."""

    def begin_refit(self) -> None: ...

    def load(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Takes tensors by their names in the base model's files. Their memory is reused once it returns."""

    def finish_refit(self) -> None:
        """Forgets all that it has cached from the old weights."""

    def wake(self) -> None:
        """Takes back the rest of its memory. Called after each refit, once the trainer has freed the bucket."""

    def readable(self) -> dict[str, torch.Tensor]:
        """The tensors that it computes with, as far as they match one in the base model's files."""
