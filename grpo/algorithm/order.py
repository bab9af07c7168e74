"""Which problem a group gets: how the sets are mixed, and how each goes through its epochs."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from grpo.algorithm.rollouts import GroupId
from grpo.algorithm.seeding import problem_order, slot_order

# More than the steps that can be under way at once, with the largest `rollout.staleness`.
_REMEMBERED_STEPS = 32


class SetShare(NamedTuple):
    problems: int
    weight: float = 1.0
    name: str | None = None


def draws_before(weights: Sequence[float], total: int) -> list[int]:
    """How many of the first `total` draws go to each set.

    A set's nth draw is due at (n + 1/2) / weight, and the draws are made in the order in which they are due. So the
    shares hold in every short stretch, and not only on average.
    """
    shares = [Fraction(str(weight)) for weight in weights]
    time = max(total - len(shares), 0) / sum(shares)
    counts = [math.ceil(time * share - Fraction(1, 2)) for share in shares]
    due = sorted(
        ((count + Fraction(1, 2)) / share, at) for at, (count, share) in enumerate(zip(counts, shares, strict=True))
    )
    for _ in range(total - sum(counts)):
        time, at = due[0]
        counts[at] += 1
        heapq.heapreplace(due, (time + 1 / shares[at], at))
    return counts


class _Draws(NamedTuple):
    problems: list[int]
    """By slot."""
    passed_over: int


class ProblemOrder:
    """A pure function of the seed. Each set is shuffled anew each epoch, and in each round of dynamic sampling."""

    def __init__(self, seed: int, prompts_a_step: int, sets: Sequence[SetShare], skipped: Sequence[int] = ()) -> None:
        """`skipped` lists problems to leave out. It need only cover those that the run reaches."""
        self._seed, self._prompts, self._sets, self._skipped = seed, prompts_a_step, sets, np.asarray(skipped, int)
        self._starts = [*accumulate((one.problems for one in sets), initial=0)]
        self._usable = np.diff(self._starts) - np.histogram(self._skipped, self._starts)[0]
        self._epochs: dict[tuple[int, int], tuple[int, np.ndarray]] = {}
        self._steps: dict[int, dict[int, _Draws]] = {}

    def problem_index(self, group: GroupId) -> int:
        return self._draws(group.step, group.round).problems[group.slot]

    def passed_over(self, step: int) -> int:
        """How many resting problems would have had their turn in the step's first round."""
        return self._draws(step, 0).passed_over

    def _draws(self, step: int, round: int) -> _Draws:
        known = self._steps.setdefault(round, {})
        if step not in known:
            self._draw(step, round)
        return known[step]

    def _draw(self, step: int, round: int) -> None:
        turns = enumerate(self._turns(step))
        self._remember(step, round, [self._problem(round, at, turn) for at, own in turns for turn in own])

    def _turns(self, step: int) -> list[range]:
        """For each set, which of its draws fall into the step."""
        weights = [one.weight for one in self._sets]
        return [*map(range, *(draws_before(weights, done * self._prompts) for done in (step - 1, step)))]

    def _problem(self, round: int, at: int, turn: int) -> int:
        epoch, offset = divmod(turn, int(self._usable[at]))
        if self._epochs.get((round, at), (None,))[0] != epoch:
            own = self._sets[at]
            order = problem_order(self._seed, round, epoch, own.problems, own.name) + self._starts[at]
            self._epochs[round, at] = epoch, order[~np.isin(order, self._skipped)]
        return int(self._epochs[round, at][1][offset])

    def _remember(self, step: int, round: int, problems: list[int], passed_over: int = 0) -> None:
        if len(self._sets) > 1:  # Updates and dynamic sampling take groups by slot, and must not prefer a set.
            problems = [problems[at] for at in slot_order(self._seed, step, round, len(problems))]
        known = self._steps[round]
        known[step] = _Draws(problems, passed_over)
        if len(known) > _REMEMBERED_STEPS:
            del known[next(iter(known))]


class Resting(NamedTuple):
    epochs: int
    delay: int
    """The steps until a result counts. With staleness, a step's prompts are drawn before the last results are in."""
    solved_in: Callable[[int], Collection[int]]
    """The problems of a step whose completions all passed."""


class RestingOrder(ProblemOrder):
    """A problem that was always solved sits out its next turns. A pure function of the seed and of earlier results."""

    def __init__(
        self, seed: int, prompts_a_step: int, sets: Sequence[SetShare], skipped: Sequence[int], resting: Resting
    ) -> None:
        super().__init__(seed, prompts_a_step, sets, skipped)
        self._resting = resting
        self._walks: dict[int, tuple[int, list[int], Counter[int]]] = {}
        """By round: the last step drawn, the turns that each set has had, and those that problems still sit out."""

    def results_changed(self, step: int) -> None:
        """If the run has gone back, and trained that step anew."""
        if any(last >= step + self._resting.delay for last, _, _ in self._walks.values()):
            self._walks.clear()
            self._steps.clear()

    def _draw(self, step: int, round: int) -> None:
        if round not in self._walks or self._walks[round][0] >= step:
            self._walks[round] = 0, [0] * len(self._sets), Counter()
        last, turns, rests = self._walks[round]
        for own_step in range(last + 1, step + 1):
            for problem in self._resting.solved_in(own_step - self._resting.delay):
                rests[problem] = self._resting.epochs
            problems, before = [], sum(turns)
            for at in (at for at, own in enumerate(self._turns(own_step)) for _ in own):
                while rests[problem := self._problem(round, at, turns[at])]:
                    rests[problem] -= 1
                    turns[at] += 1
                problems.append(problem)
                turns[at] += 1
            self._remember(own_step, round, problems, sum(turns) - before - len(problems))
        self._walks[round] = step, turns, rests
