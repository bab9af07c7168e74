"""Several data sets as one, with their problems numbered through them in order."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain

import numpy as np

from grpo.data.data_set import DataSet
from grpo.data.problems import Problem


@dataclass(frozen=True, eq=False)
class Mixture:
    sets: tuple[DataSet, ...]

    @cached_property
    def starts(self) -> list[int]:
        """The number of each set's first problem, and then the number of all problems."""
        return [*accumulate(map(len, self.sets), initial=0)]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Problem:
        at = bisect_right(self.starts, index) - 1
        return self.sets[at][index - self.starts[at]]

    def __iter__(self) -> Iterator[Problem]:
        return chain(*self.sets)

    @property
    def fingerprint(self) -> str | None:
        if not any(one.id.name for one in self.sets):
            return self.sets[0].fingerprint if self.sets else None
        return hashlib.sha256(repr([(one.id.name, one.fingerprint) for one in self.sets]).encode()).hexdigest()

    @property
    def has_images(self) -> bool:
        return any(one.has_images for one in self.sets)

    @property
    def prompt_hashes(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, "<u8"), *(one.prompt_hashes for one in self.sets)])
