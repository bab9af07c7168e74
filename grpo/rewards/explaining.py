"""Says how a completion's scores add up to its reward."""

import math
from collections.abc import Mapping

from grpo.algorithm.rollouts import Score


def explained(score: Score, weights: Mapping[str, float]) -> list[str]:
    """A line for each reward in `weights`, and one for the other numbers that the rewards have reported."""
    given = {label: value for label, value in score.parts.items() if value is not None}
    own = {label: value for label, value in given.items() if "/" not in label}
    adds_up = own.keys() <= weights.keys() and (
        score.total is None or math.isclose(sum(weights[at] * own[at] for at in own), score.total, abs_tol=1e-9)
    )
    if adds_up:
        lines = [_term(label, own.get(label), weight) for label, weight in weights.items()]
    else:
        lines = [*(f"{label} {value:.4g}" for label, value in own.items()), "The rewards' weights have changed since."]
    if score.total is None and weights:
        lines.append("It has no reward, as a call has failed or none gave a score.")
    if details := [f"{label} {value:.4g}" for label, value in given.items() if label not in own]:
        lines.append(f"Reported and not counted: {', '.join(details)}")
    return lines


def _term(label: str, value: float | None, weight: float) -> str:
    if value is None:
        return f"{label} gave no score"
    return f"{label} {value:.4g}" + (
        f" \N{MULTIPLICATION SIGN} {weight:g} = {value * weight:.4g}" if weight != 1 else ""
    )
