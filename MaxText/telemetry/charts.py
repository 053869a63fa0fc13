"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

_WIDTH, _HEIGHT = 520, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 12, 36
_COLUMNS = 400
_COLOURS = ("#2a6fdb", "#e07b18", "#2a9d5c", "#c93a5b", "#8659c9", "#1c9fb0", "#a08a14", "#7d7d7d")


class Line(NamedTuple):
    label: str
    colour: str
    points: Sequence[tuple[float, float]]  # Step and value, by step.
    restarts: Sequence[int] = ()


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def legend(entries: Sequence[tuple[str, str]]) -> str:
    items = (f'<span><i style="background:{shade}"></i>{escape(label)}</span>' for label, shade in entries)
    return f'<p class="legend">{"".join(items)}</p>'


def chart(title: str, lines: Sequence[Line]) -> str:
    """Empty if no line has a point. Restarts are dashed lines, and values that are not finite are crosses."""
    if not (lines := [line for line in lines if line.points]):
        return ""
    arrays = [np.array(line.points, np.float64) for line in lines]
    steps, values = np.concatenate(arrays).T
    finite = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    first, last = steps.min(), max(steps.max(), steps.min() + 1)
    levels = _ticks(finite.min(), finite.max())

    def x(step: float) -> float:
        return round(_LEFT + (step - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        return round(_TOP + (levels[-1] - value) / (levels[-1] - levels[0]) * (_HEIGHT - _TOP - _BOTTOM), 1)

    floor, parts = _HEIGHT - _BOTTOM, []
    for level in levels:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(level)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(level) + 4}" text-anchor="end">{_number(level)}</text>')
    for step in (step for step in _ticks(first, last) if first <= step <= last and step == int(step)):
        parts.append(f'<text x="{x(step)}" y="{floor + 16}" text-anchor="middle">{_number(step)}</text>')
    parts.append(f'<text x="{(_LEFT + _WIDTH - _RIGHT) / 2}" y="{_HEIGHT - 4}" text-anchor="middle">step</text>')
    for line, points in zip(lines, arrays, strict=True):
        good = np.isfinite(points[:, 1])
        shown = _thinned(points[good])
        parts.append(f'<g stroke="{line.colour}"><title>{escape(line.label)}</title>')
        for place in sorted({x(step) for step in line.restarts if first <= step <= last}):
            parts.append(f'<path class="restart" d="M{place} {_TOP}V{floor}"/>')
        for place in sorted({round(x(step)) for step in points[~good, 0]}):
            parts.append(f'<path class="broken" d="M{place - 3} {_TOP - 3}l6 6m0 -6l-6 6"/>')
        parts.append(f'<polyline points="{" ".join(f"{x(step)},{y(value)}" for step, value in shown)}"/>')
        for step, value in shown if len(shown) <= 40 else ():
            tip = f"<title>{escape(line.label)}, step {step:.0f}: {value:.5g}</title>"
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="2" fill="{line.colour}">{tip}</circle>')
        parts.append("</g>")
    drawing = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    key = legend([(line.label, line.colour) for line in lines])
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}{key}</figure>"


def _thinned(points: np.ndarray) -> np.ndarray:
    """The lowest and highest point of each column of pixels, so that no spike is lost."""
    if len(points) <= 2 * _COLUMNS:
        return points
    columns = np.array_split(points, _COLUMNS)
    return np.concatenate([column[sorted({column[:, 1].argmin(), column[:, 1].argmax()})] for column in columns])


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-4 * abs(high):
        low, high = low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _number(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e9:
            return f"{value / size:.6g}{suffix}"
    return f"{value:.5g}"
