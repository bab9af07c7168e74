"""All that is random in a run, as pure functions of its seed."""

import hashlib

import numpy as np

from grpo.algorithm.rollouts import GroupId


def sampling_seed(seed: int, group: GroupId) -> int:
    """Completion `i` is sampled with this seed plus `i`. Hashing keeps different groups' seeds apart."""
    return _hashed(f"sample {seed} {group.step} {group.round} {group.slot}")


def evaluation_seed(seed: int, slot: int) -> int:
    """The same at every step, so that two evaluations differ by the weights and not by luck."""
    return _hashed(f"evaluate {seed} {slot}")


def adapter_seed(seed: int) -> int:
    return _hashed(f"adapter {seed}")


def turn_seed(seed: int, copy: int, turn: int) -> int:
    """For a later turn of a group's episode, and for the tools that it calls."""
    return _hashed(f"turn {seed} {copy} {turn}")


def continuation_seed(seed: int, sampled: int) -> int:
    """For the rest of a reply that was paused after that many tokens. Its own seed would repeat their draws."""
    return _hashed(f"continue {seed} {sampled}")


def problem_order(seed: int, round: int, epoch: int, problems: int, data_set: str | None = None) -> np.ndarray:
    return _shuffled(f"order {seed} {round} {epoch}" + (f" {data_set}" if data_set else ""), problems)


def slot_order(seed: int, step: int, round: int, slots: int) -> np.ndarray:
    return _shuffled(f"slots {seed} {step} {round}", slots)


def _shuffled(text: str, count: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw stream the same across releases, but not `permutation`.
    return np.argsort(np.random.PCG64(_hashed(text)).random_raw(count), kind="stable").astype(np.int32)


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 2
