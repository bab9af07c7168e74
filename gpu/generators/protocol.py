"""What every generator backend offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from grpo.rollouts import Sampling


@dataclass(frozen=True)
class Request:
    prompt_ids: np.ndarray
    seed: int


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    logprobs: np.ndarray


class Generator(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling, stop_ids: frozenset[int]) -> list[list[Sample]]:
        """`sampling.completions` samples for each request."""

    def sleep(self) -> None:
        """Leaves the device to the trainer. The weights may be lost until the next refit."""

    def begin_refit(self) -> None: ...

    def load(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Takes tensors by their names in the base model's files. Their memory is reused once it returns."""

    def finish_refit(self) -> None:
        """Forgets all that it has cached from the old weights."""

    def readable(self) -> dict[str, torch.Tensor]:
        """The tensors that it computes with, as far as they match one in the base model's files."""
