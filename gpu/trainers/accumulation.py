"""Adds up the gradient of an update, within the GPU's memory."""

import gc
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch

from gpu.trainers.protocol import Logprobs, Trainer
from grpo.algorithm.rollouts import Completion, Group
from grpo.errors import MicrobatchTooLarge, PermanentError

Result = TypeVar("Result")


class Accumulation:
    """It keeps the groups of all instalments, since running out of memory costs the whole gradient so far."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._accumulated = trainer, 0
        self.instalments: list[Sequence[Group]] = []
        self.logprobs: dict[Completion, np.ndarray] = {}
        """From the forward passes."""

    @property
    def groups(self) -> list[Group]:
        return [group for instalment in self.instalments for group in instalment]

    def add(self, groups: Sequence[Group], old: Logprobs | None = None) -> None:
        self.instalments.append(groups)
        within_memory(self._trainer, self.groups, lambda: self._catch_up(old))

    def _catch_up(self, old: Logprobs | None) -> None:
        first, self._accumulated = self._accumulated, 0
        for groups in self.instalments[first:]:
            self.logprobs |= self._trainer.accumulate(groups, old)
        self._accumulated = len(self.instalments)


def within_memory(trainer: Trainer, groups: Sequence[Group], passes: Callable[[], Result]) -> Result:
    """Halves the micro-batch until the passes fit. The gradient does not depend on it."""
    longest = max(len(group.prompt_ids) + len(c.ids) for group in groups for c in group.completions) if groups else 1
    while True:
        try:
            return passes()
        except RuntimeError as error:
            # An out-of-memory error during autotuning comes wrapped in the compiler's own exception.
            if not isinstance(getattr(error, "inner_exception", error), torch.OutOfMemoryError):
                raise
            if trainer.microbatch_tokens <= longest:
                raise PermanentError(
                    f"The GPU is out of memory even for one sequence of {longest} tokens. Unless they are in force, "
                    "set `trainer.activation_checkpointing=true` and `trainer.optimizer_offload=true`. "
                    f"Else lower `rollout.max_new_tokens`. {error}"
                ) from None
            if trainer.ranks.size > 1:
                raise MicrobatchTooLarge(
                    f"{trainer.microbatch_tokens} tokens in a pass are too many. {error}"
                ) from None
        # Outside the handler, whose traceback holds the activations.
        gc.collect()
        trainer.discard()
        trainer.microbatch_tokens //= 2
