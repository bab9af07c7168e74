"""An evaluation's statistics. Samples of one prompt are not independent, so standard errors are over prompts."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from grpo.algorithm.rollouts import Score


def passes(score: Score, marks: Mapping[str, float]) -> bool:
    """`marks` has the least score of each reward that decides. A completion without that score does not pass."""
    return all((part := score.parts.get(label)) is not None and part >= mark for label, mark in marks.items())


def pass_at(k: int, passed: Sequence[bool]) -> float:
    """The chance that at least one passes among `k` of these samples. It is an unbiased estimate of pass@k."""
    return 1 - math.comb(len(passed) - sum(passed), k) / math.comb(len(passed), k)


def majority_vote(answers: Sequence[str | None], passed: Sequence[bool]) -> float:
    """The chance that the most common answer is right, if a tie is broken at random. No answer is no vote."""
    votes = defaultdict(list)
    for answer, is_right in zip(answers, passed, strict=True):
        if answer:
            votes[answer].append(is_right)
    most = max(map(len, votes.values()), default=0)
    return fmean(fmean(own) for own in votes.values() if len(own) == most) if votes else 0.0


def mean_and_stderr(totals: Sequence[float], counts: Sequence[int]) -> tuple[float | None, float | None]:
    """From each prompt's sum of values, and the number of values in it."""
    prompts, count = sum(map(bool, counts)), sum(counts)
    if not count:
        return None, None
    mean = math.fsum(totals) / count
    squares = math.fsum((total - mean * own) ** 2 for total, own in zip(totals, counts, strict=True))
    return mean, math.sqrt(squares * prompts / (prompts - 1)) / count if prompts > 1 else None
