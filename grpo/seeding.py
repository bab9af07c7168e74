"""Which problem a group gets and how it samples: pure functions of the run's seed and the group's id."""

import functools
import hashlib

import numpy as np

from grpo.rollouts import GroupId


def sampling_seed(seed: int, group: GroupId) -> int:
    """Completion `i` uses this plus `i`. A hash keeps the ranges of different groups apart."""
    return _hashed(f"sample {seed} {group.step} {group.round} {group.slot}")


def problem_position(seed: int, group: GroupId, prompts_a_step: int, problems: int) -> int:
    """Walks through the problems in a new random order each epoch."""
    epoch, offset = divmod((group.step - 1) * prompts_a_step + group.slot, problems)
    return int(_order(_hashed(f"order {seed} {group.round} {epoch}"), problems)[offset])


@functools.lru_cache(maxsize=2)
def _order(seed: int, size: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw stream the same across releases, but not `permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 2
