"""A run's rewards as a small SVG."""

import numpy as np

from checkpoints.lines import Line

_WIDTH, _HEIGHT, _MARGIN = 640, 320, 56
_MOST_POINTS = 300
_SERIES = (("reward/mean", "training", "#2563eb"), ("eval/reward", "held out", "#ea580c"))


def reward_curve(metrics: list[Line]) -> str:
    series = [(_points(metrics, key), label, colour) for key, label, colour in _SERIES]
    series = [entry for entry in series if len(entry[0])]
    everything = np.concatenate([points for points, _, _ in series] or [np.zeros((1, 2))])
    (_, low), (last, high) = everything.min(0), everything.max(0)
    high = high if high > low else low + 1
    right, bottom = _WIDTH - _MARGIN / 2, _HEIGHT - _MARGIN / 2 - 8
    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        f'<path d="M{_MARGIN} {_MARGIN - 16}V{bottom}H{right}" fill="none" stroke="#888"/>',
        f'<text x="{_MARGIN - 6}" y="{_MARGIN - 4}" text-anchor="end">{high:.3g}</text>',
        f'<text x="{_MARGIN - 6}" y="{bottom}" text-anchor="end">{low:.3g}</text>',
        f'<text x="{_MARGIN}" y="{bottom + 20}">0</text>',
        f'<text x="{right}" y="{bottom + 20}" text-anchor="end">step {last:.0f}</text>',
    ]
    for at, (points, label, colour) in enumerate(series):
        xs = np.interp(points[:, 0], [0, max(last, 1)], [_MARGIN, right])
        ys = np.interp(points[:, 1], [low, high], [bottom, _MARGIN - 8])
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))
        parts += [
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<circle cx="{xs[-1]:.1f}" cy="{ys[-1]:.1f}" r="3" fill="{colour}"/>',
            f'<text x="{_MARGIN + 100 * at}" y="24" fill="{colour}">{label}</text>',
        ]
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="14">{"".join(parts)}</svg>'
    )


def _points(metrics: list[Line], key: str) -> np.ndarray:
    """Step and value. Neighbours are averaged in a long run."""
    points = np.array([(line["step"], line[key]) for line in metrics if line.get(key) is not None], float).reshape(
        -1, 2
    )
    if len(points) <= _MOST_POINTS:
        return points
    return np.array([piece.mean(0) for piece in np.array_split(points, _MOST_POINTS)])
