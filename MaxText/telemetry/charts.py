"""Line charts as inline SVG, drawn by pygal."""

import re
from collections.abc import Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

_WIDTH = 520
_HEIGHT = 260
_PIXEL_COLUMNS = 400
_LOGARITHMIC_TICKS = 5
_MOST_DOTS = 40  # A line with no more points than this gets a dot and a tooltip for each.
_COLOURS = ("#2a6fdb", "#e07b18", "#2a9d5c", "#c93a5b", "#8659c9", "#1c9fb0", "#a08a14", "#7d7d7d")

# The page's style for pygal's elements. It replaces pygal's own, which does not follow a dark page.
STYLE = """
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { fill: currentColor; font-size: 11px; opacity: .75; text-anchor: middle } .axis.y text { text-anchor: end }
svg .background { fill: none } .axis .line { stroke: #8883 }
.series .line { fill: none; stroke: currentColor; stroke-width: 1.4; stroke-linejoin: round }
.series .dot { fill: currentColor } .restart .line { stroke-dasharray: 3 4; opacity: .6 }
.phase .line { stroke-dasharray: 1 3; stroke-width: 1.8 } .raw { opacity: .22 } .average .line { stroke-dasharray: 6 3 }
.not-finite .dot { fill: none; stroke: currentColor; stroke-width: 1.5 }
.legend { font-size: .85em; margin: .2em 0 } .legend span { margin-right: 1.2em }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px }
"""


class Line(NamedTuple):
    """One curve of a chart."""

    label: str
    colour: str
    points: Sequence[tuple[float, float]]  # (place, value), from left to right. A place is a step or a token count.
    restarts: Sequence[float] = ()  # The places at which the run was restarted,
    phases: Sequence[float] = ()  # and those at which a phase began.
    look: str = "curve"  # Its CSS class: curve; average, which is dashed; or raw, which is faint and has no legend.


class Axes(NamedTuple):
    """What the places of a chart count, and how its values are spaced."""

    unit: str = "step"
    logarithmic: bool = False  # Then values that are not positive are left out.


def colour(index: int) -> str:
    """Returns the colour of a chart's line with this index."""
    return _COLOURS[index % len(_COLOURS)]


def legend(entries: Sequence[tuple[str, str]]) -> str:
    """Returns the HTML of a legend, from (label, colour) pairs."""
    items = [f'<span><i style="background:{shade}"></i>{escape(label)}</span>' for label, shade in entries]
    return f'<p class="legend">{"".join(items)}</p>'


def chart(title: str, lines: Sequence[Line], axes: Axes | None = None) -> str:
    """Returns an HTML figure, or nothing if no line has a point. It needs `STYLE` in the page.

    A restart is a dashed line, a new phase a dotted one, and a value that is not finite a ring at the top.
    """
    axes = axes or Axes()
    if axes.logarithmic:
        lines = [line._replace(points=[point for point in line.points if not point[1] <= 0]) for line in lines]
    lines = [line for line in lines if line.points]
    if not lines:
        return ""
    key = legend([(line.label, line.colour) for line in lines if line.look == "curve"])
    return f"<figure><figcaption>{escape(title)}</figcaption>{_svg(title, lines, axes)}{key}</figure>"


def _svg(title: str, lines: Sequence[Line], axes: Axes) -> str:
    import pygal
    from pygal.etree import etree

    # pygal's own logarithmic scale would take both axes.
    heights_of = np.log10 if axes.logarithmic else np.asarray
    places, values = np.concatenate([line.points for line in lines], dtype=np.float64).T
    left = float(places.min())
    right = max(float(places.max()), left + 1)
    bottom, top = _value_range(heights_of(values))
    plot = pygal.XY(
        width=_WIDTH,
        height=_HEIGHT,
        margin=6,
        margin_right=24,
        x_title=axes.unit,
        xrange=(left, right),
        range=(bottom, top),
        max_scale=6,
        min_scale=3,
        value_formatter=_number,
        x_value_formatter=_whole_number,
        truncate_label=-1,
        show_legend=False,
        css=[],
        js=[],
    )
    if axes.logarithmic:
        plot.y_labels = _logarithmic_ticks(bottom, top)
    looks = []  # The CSS class and the colour of each series, in the order that they are added.
    for line in lines:
        points = np.array(line.points, np.float64)
        points = np.column_stack([points, heights_of(points[:, 1])])
        finite = np.isfinite(points[:, 1])
        shown = _thinned(points[finite]).tolist()
        if len(shown) <= _MOST_DOTS:
            plot.add("", [_dot(line, axes, *point) for point in shown], dots_size=2)
        else:
            plot.add("", [(place, height) for place, _, height in shown], show_dots=False)
        looks.append((line.look, line.colour))
        if not finite.all():
            broken = [part[0] for part in np.array_split(points[~finite], _PIXEL_COLUMNS) if len(part)]
            plot.add("", [_dot(line, axes, place, value, top) for place, value, _ in broken], stroke=False, dots_size=3)
            looks.append(("not-finite", line.colour))
        for look, marks in (("restart", line.restarts), ("phase", line.phases)):
            for place in sorted({place for place in marks if left <= place <= right}):
                plot.add("", [(place, bottom), (place, top)], show_dots=False)
                looks.append((look, line.colour))

    drawing = plot.render_tree().find("g")  # Without pygal's script, style and title.
    for index, (css_class, shade) in enumerate(looks):
        for group in drawing.iterfind(f".//g[@class='series serie-{index} color-{index}']"):
            group.attrib.update({"class": f"series {css_class}", "style": f"color:{shade}"})
    content = re.sub(
        r"^<g [^>]*?(?= class=)", "<g", etree.tostring(drawing, encoding="unicode")
    )  # lxml adds namespaces.
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{content}</svg>'


def _dot(line: Line, axes: Axes, place: float, value: float, height: float) -> dict[str, Any]:
    """Returns a point with a tooltip, as pygal takes it."""
    label = "".join(filter(str.isprintable, line.label))  # XML has no place for control characters.
    return {"value": (float(place), height), "label": f"{label}, {axes.unit} {place:.0f}: {value:.5g}"}


def _value_range(values: np.ndarray) -> tuple[float, float]:
    """Returns the ends of the vertical axis. A flat curve gets a tenth of its value above and below."""
    finite = values[np.isfinite(values)].tolist() or [0.0]
    low = min(finite)
    high = max(finite)
    if high - low > 1e-4 * abs(high):
        return low, high
    room = (abs(high) or 1) / 10
    return low - room, high + room


def _logarithmic_ticks(bottom: float, top: float) -> list[dict[str, Any]]:
    """Returns a few round values between two heights, evenly spaced on a logarithmic axis."""
    heights = np.linspace(bottom, top, 2 * _LOGARITHMIC_TICKS + 1)[1::2]
    # With one digit more than the ratio of two ticks needs, rounding keeps them apart.
    digits = max(int(np.ceil(-np.log10(10 ** (heights[1] - heights[0]) - 1))), 0) + 1
    rounded = {float(f"{10**height:.{digits}g}") for height in heights}
    values = sorted(value for value in rounded if bottom <= np.log10(value) <= top)
    return [{"value": float(np.log10(value)), "label": _number(value)} for value in values]


def _thinned(points: np.ndarray) -> np.ndarray:
    """Returns the lowest and highest of `points` [count, 3] in each column of pixels, so that no spike is lost."""
    if len(points) <= 2 * _PIXEL_COLUMNS:
        return points
    columns = np.array_split(points, _PIXEL_COLUMNS)
    return np.concatenate([column[sorted({column[:, 1].argmin(), column[:, 1].argmax()})] for column in columns])


def _whole_number(place: float) -> str:
    return _number(place) if float(place).is_integer() else ""


def _number(value: float) -> str:
    """Returns a tick's label, such as 0.25, 20k or 1.5M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if size <= abs(value) < 1e3 * size:
            return f"{value / size:.6g}{suffix}"
    if 1e4 <= abs(value) < 1e6:
        return f"{value / 1e3:.6g}k"
    return f"{value:.5g}"
