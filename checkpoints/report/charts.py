"""Metrics by step as small SVG charts, for the report and for the Prefect UI."""

import itertools
import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from checkpoints.lines import Line
from grpo.algorithm.evaluations import Evaluation, percent

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#64748b")

_LEFT, _RIGHT, _BOTTOM, _LEGEND_LINE, _LETTER = 58, 16, 26, 18, 7
_MOST_POINTS, _MOST_DOTS = 300, 40


def reward_chart(
    metrics: list[Line], evaluations: Sequence[Evaluation], breaks: Sequence[int], width: int, height: int
) -> str | None:
    names = {evaluation.name for evaluation in evaluations}
    training, evaluation = "training", names.pop() if len(names) == 1 else "evaluation"
    if least := max((line.get("unscored", 0) for line in metrics), default=0):
        training += f" (down to {percent(1 - least)} scored)"
    if least := max((one.unscored for one in evaluations), default=0):
        evaluation += f" (down to {percent(1 - least)} scored)"
    return chart(metrics, {"reward/mean": training, "eval/reward": evaluation}, width, height, breaks)


def chart(
    metrics: list[Line], labels: Mapping[str, str], width: int, height: int, breaks: Sequence[int] = ()
) -> str | None:
    """`labels` names each series by its key. Curves are cut after `breaks`. None if there is nothing to draw."""
    series = {label: points for key, label in labels.items() if len(points := _points(metrics, key))}
    if not series:
        return None
    everything = np.concatenate(list(series.values()))
    steps, values = _ticks(0, max(everything[:, 0].max(), 1), 1), _ticks(everything[:, 1].min(), everything[:, 1].max())
    parts, top = _legend(list(series), width)
    right, bottom = width - _RIGHT, height - _BOTTOM

    def x(step: np.ndarray | float) -> Any:
        return np.interp(step, [steps[0], steps[-1]], [_LEFT, right])

    def y(value: np.ndarray | float) -> Any:
        return np.interp(value, [values[0], values[-1]], [bottom, top])

    for value in values:
        parts.append(f'<path d="M{_LEFT} {y(value):.1f}H{right}" stroke="#e5e7eb"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4:.1f}" text-anchor="end">{value:.6g}</text>')
    parts += [f'<text x="{x(step):.1f}" y="{bottom + 18}" text-anchor="middle">{step:.0f}</text>' for step in steps]
    parts += [
        f'<path d="M{x(step + 0.5):.1f} {top}V{bottom}" stroke="#555" stroke-dasharray="4 3">'
        f"<title>The rewards or the evaluation changed after step {step}</title></path>"
        for step in breaks
    ]
    for (label, points), colour in zip(series.items(), itertools.cycle(COLOURS)):
        for piece in filter(len, np.split(points, np.searchsorted(points[:, 0], breaks, side="right"))):
            path = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x(piece[:, 0]), y(piece[:, 1]), strict=True))
            parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.8"/>')
        parts += [
            f'<circle cx="{x(step):.1f}" cy="{y(value):.1f}" r="2.5" fill="{colour}">'
            f"<title>{escape(label)}: {value:.4g} at step {step:.0f}</title></circle>"
            for step, value in points[0 if len(points) <= _MOST_DOTS else -1 :]
        ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="sans-serif" font-size="12" fill="#555"><rect width="{width}" height="{height}" fill="white"/>'
        f"{''.join(parts)}</svg>"
    )


def _legend(labels: list[str], width: int) -> tuple[list[str], int]:
    """Returns the legend's SVG elements, and the height that they take."""
    parts, left, line = [], _LEFT, _LEGEND_LINE
    for label, colour in zip(labels, itertools.cycle(COLOURS)):
        room = _LETTER * (len(label) + 2)
        if left > _LEFT and left + room > width:
            left, line = _LEFT, line + _LEGEND_LINE
        parts.append(f'<text x="{left}" y="{line - 4}" fill="{colour}">{escape(label)}</text>')
        left += room
    return parts, line + 10


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Round numbers from below `low` to above `high`."""
    span = max(high - low, 1e-4 * abs(high)) if high > low else abs(high) or 1
    unit = 10 ** math.floor(math.log10(span / 5))
    pitch = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= span), least)
    first = math.floor(round(low / pitch, 6))
    return [pitch * at for at in range(first, max(math.ceil(round(high / pitch, 6)), first + 1) + 1)]


def _points(metrics: list[Line], key: str) -> np.ndarray:
    """Rows of (step, value). In a long run, each stretch keeps its lowest and its highest point."""
    pairs = [(line["step"], line[key]) for line in metrics if line.get(key) is not None]
    points = np.array(pairs, float).reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if len(points) <= _MOST_POINTS:
        return points
    stretches = np.array_split(np.arange(len(points)), _MOST_POINTS // 2)
    extremes = (at[pick(points[at, 1])] for at in stretches for pick in (np.argmin, np.argmax))
    return points[sorted({0, *extremes, len(points) - 1})]
