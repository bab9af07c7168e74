"""Which of a run's checkpoints are kept."""

from collections.abc import Collection, Sequence

from grpo.algorithm.evaluations import Evaluation, best_of
from grpo.config.recipe import Checkpoint


def steps_to_keep(
    steps: Collection[int],
    settings: Checkpoint,
    evaluations: Sequence[Evaluation],
    milestones: Collection[int] = (),
    metric: str | None = None,
) -> set[int]:
    best = best_steps(steps, evaluations, metric)
    return {*sorted(steps)[-settings.keep :], *_multiples(steps, settings), *best, *milestones} & set(steps)


def best_steps(steps: Collection[int], evaluations: Sequence[Evaluation], metric: str | None) -> set[int]:
    """Each series of evaluations has a best of its own, as none can be compared with another."""
    series = [[one for one in evaluations if one.series == number] for number in {one.series for one in evaluations}]
    return {found.step for one in series if (found := best_of(one, steps, metric))}


def milestones_after(steps: Collection[int], earlier: Checkpoint, now: Checkpoint) -> set[int]:
    """What the earlier settings kept and the new ones would delete. The user may only have left an override out."""
    newest = sorted(steps)[-earlier.keep :]
    return {*newest[: -now.keep], *_multiples(steps, earlier)} - _multiples(steps, now)


def _multiples(steps: Collection[int], settings: Checkpoint) -> set[int]:
    return {step for step in steps if settings.keep_every and step % settings.keep_every == 0}
