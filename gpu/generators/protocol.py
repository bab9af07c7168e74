"""What every generator backend offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from grpo.algorithm.rollouts import Sampling
from grpo.data.images.processor import Pixels

SampleId = tuple[int, int]
"""(index of the group within the engine, index of the completion within the group)"""


@dataclass(frozen=True)
class Request:
    prompt_ids: np.ndarray
    seed: int
    """Completion `i` is sampled with `seed + i`."""
    pixels: Pixels | None = None
    limit: int | None = None
    """The most new tokens for this request, if lower than `Sampling.max_new_tokens`."""
    copies: int = 1
    shared: int | None = None
    """How many of the first ids other requests begin with too, if not all."""

    def limit_in(self, sampling: Sampling) -> int:
        return self.limit or sampling.max_new_tokens


@dataclass(frozen=True)
class Sample:
    ids: np.ndarray
    logprobs: np.ndarray
    experts: np.ndarray | None = None
    """If asked for: the choices for the prompt's ids and then for all but the last of `ids`."""
    is_paused: bool = False
    """It has not ended, and another request has to go on with it. It then has no experts."""


class Stream(Protocol):
    """A decoding loop that accepts new requests while others are in progress."""

    patience: float
    """How many seconds the caller should wait for further requests before it calls `advance`."""
    steps: int
    """How often it has drawn a token for its whole batch."""
    tokens: int

    @property
    def is_busy(self) -> bool: ...

    def add(self, request: Request, sample_ids: Sequence[SampleId]) -> None:
        """There is an id for each of the request's copies."""

    def advance(self) -> dict[SampleId, Sample]:
        """Does some of the work, and gives the samples that this has finished or paused."""

    def drawn(self) -> dict[SampleId, Sample]:
        """The unfinished samples, as far as they have come."""

    def abort(self) -> None:
        """Forgets all requests, after which the weights may change."""


class Generator(Protocol):
    def stream(self, sampling: Sampling, stop_ids: frozenset[int]) -> Stream: ...

    def sleep(self) -> None:
        """Frees device memory for a colocated trainer. The weights may be lost until the next refit."""

    def begin_refit(self) -> None: ...

    def load(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Loads tensors named as in the base model's files. The caller reuses their memory afterwards."""

    def finish_refit(self) -> None:
        """Drops everything that was cached from the old weights."""

    def wake(self) -> None:
        """Reallocates the rest of what `sleep` freed. Called after each refit, once the trainer's bucket is freed."""

    def readable(self) -> dict[str, torch.Tensor]:
        """The live weights that match a tensor in the base model's files, by that name. Used to verify a refit."""
