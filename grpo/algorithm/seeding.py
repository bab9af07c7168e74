"""Which problem a group gets and how it samples: pure functions of the run's seed and the group's id."""

import hashlib
from collections.abc import Sequence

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


def problem_order(seed: int, round: int, epoch: int, problems: int) -> np.ndarray:
    # NumPy keeps a bit generator's raw stream the same across releases, but not `permutation`.
    draws = np.random.PCG64(_hashed(f"order {seed} {round} {epoch}")).random_raw(problems)
    return np.argsort(draws, kind="stable").astype(np.int32)


class ProblemOrder:
    """Shuffles the problems anew each epoch. Each round of dynamic sampling has its own order."""

    def __init__(self, seed: int, prompts_a_step: int, problems: int, skipped: Sequence[int] = ()) -> None:
        """`skipped` lists problems to leave out. It need only cover those that the run reaches."""
        self._seed, self._prompts, self._problems, self._skipped = seed, prompts_a_step, problems, skipped
        self._latest: dict[int, tuple[int, np.ndarray]] = {}

    def problem_index(self, group: GroupId) -> int:
        epoch, offset = divmod((group.step - 1) * self._prompts + group.slot, self._problems - len(self._skipped))
        if group.round not in self._latest or self._latest[group.round][0] != epoch:
            order = problem_order(self._seed, group.round, epoch, self._problems)
            self._latest[group.round] = epoch, order[~np.isin(order, self._skipped)]
        return int(self._latest[group.round][1][offset])


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 2
