"""Line charts as inline SVG, drawn by pygal."""

import math
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

_WIDTH = 520
_HEIGHT = 260
_OPTIONS: dict[str, Any] = {"width": _WIDTH, "height": _HEIGHT, "margin": 6, "margin_right": 24, "max_scale": 6}
_OPTIONS |= {"show_legend": False, "css": [], "js": [], "truncate_label": -1}
_PIXEL_COLUMNS = 400
_MOST_DOTS = 40  # A line with no more points than this gets a dot and a tooltip for each.
_MOST_TICKS = 8
_TICK_LETTERS = 72  # That fit below a chart.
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
.legend { font-size: .85em; margin: .2em 0 } .legend span { display: inline-block; margin-right: 1.2em }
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


class Series(NamedTuple):
    """Some points of a scatter plot."""

    label: str  # Empty: it is not in the legend.
    colour: str
    points: Sequence[tuple[float, float, str]]  # x, y, and what the tooltip calls it.
    look: str = "dots"  # Its CSS class: dots; not-finite, which are rings; or curve or average, which are lines.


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


def scatter(
    title: str, x_title: str, series: Sequence[Series], logarithmic: bool, ticks: Mapping[float, str] | None = None
) -> str:
    """Returns an HTML figure. `logarithmic` is for the horizontal axis, and `ticks` has its labels, by their places."""
    import pygal

    series = [own for own in series if own.points]
    place_of = math.log10 if logarithmic else float
    places = [place_of(x) for own in series for x, _, _ in own.points]
    heights = [y for own in series for _, y, _ in own.points]
    ranges = {"xrange": _with_room(min(places), max(places)), "range": _with_room(min(heights), max(heights))}
    plot = pygal.XY(**_OPTIONS | ranges, x_title=x_title, value_formatter="{:.5g}".format, dots_size=3)
    plot.config.x_value_formatter = lambda place: f"{10**place if logarithmic else place:.3g}"
    if logarithmic and not (ticks and len(ticks) <= _MOST_TICKS):
        ticks = _round_ticks(*ranges["xrange"])
    if ticks and len(ticks) <= _MOST_TICKS:
        labels = {place_of(x): _printable(text)[-_TICK_LETTERS // len(ticks) :] for x, text in sorted(ticks.items())}
        plot.x_labels = [{"value": place, "label": text} for place, text in labels.items()]
    for own in series:
        is_line = own.look in ("curve", "average")
        points = [{"value": (place_of(x), y), "label": f"{_printable(name)}: {y:.5g}"} for x, y, name in own.points]
        plot.add("", points, stroke=is_line, show_dots=not is_line)
    drawing = _inline(title, plot, [(own.look, own.colour) for own in series])
    key = legend([(own.label, own.colour) for own in series if own.label])
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawing}{key}</figure>"


def _round_ticks(low: float, high: float) -> dict[float, str]:
    """Returns labels for an axis between two powers of ten. If even the powers are too many, pygal chooses."""
    powers = range(math.floor(low), math.ceil(high) + 1)
    for digits in ((1, 2, 5), (1, 3), (1,)):
        values = [digit * 10.0**power for power in powers for digit in digits]
        ticks = {value: f"{value:g}" for value in values if low <= math.log10(value) <= high}
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks


def _with_room(low: float, high: float) -> tuple[float, float]:
    room = max((high - low) / 12, abs(high) / 1000) or 1
    return low - room, high + room


def _svg(title: str, lines: Sequence[Line], axes: Axes) -> str:
    import pygal

    plot = pygal.XY(**_OPTIONS, x_title=axes.unit, x_value_formatter=_count, value_formatter="{:.5g}".format)
    height_of: Any = np.asarray
    if axes.logarithmic:  # pygal's own logarithmic scale would take both axes.
        height_of = np.log10
        plot.config.value_formatter = lambda height: f"{10**height:.4g}"
    places, values = np.concatenate([line.points for line in lines], dtype=np.float64).T
    heights = height_of(values[np.isfinite(values)]).tolist() or [0.0]
    bottom = min(heights)
    top = max(heights)
    if top - bottom <= 1e-4 * abs(top):  # pygal never ends its search for ticks between two neighbouring floats.
        room = (abs(top) or 1) / 10
        bottom, top = plot.config.range = (bottom - room, top + room)
    looks = []  # The CSS class and the colour of each series, in the order that they are added.

    def add(points: list[Any], look: str, line: Line, **options: Any) -> None:
        plot.add("", points, **options)
        looks.append((look, line.colour))

    for line in lines:
        points = np.array(line.points, np.float64)
        finite = np.isfinite(points[:, 1])
        shown = _thinned(points[finite])
        if len(shown) <= _MOST_DOTS:
            add([_dot(line, axes, place, value, height_of(value)) for place, value in shown], line.look, line)
        else:
            add(np.column_stack([shown[:, 0], height_of(shown[:, 1])]).tolist(), line.look, line, show_dots=False)
        if not finite.all():
            broken = [part[0] for part in np.array_split(points[~finite], _PIXEL_COLUMNS) if len(part)]
            add([_dot(line, axes, place, value, top) for place, value in broken], "not-finite", line, stroke=False)
        for look, marks in (("restart", line.restarts), ("phase", line.phases)):
            for place in sorted({place for place in marks if places.min() <= place <= places.max()}):
                add([(place, bottom), (place, top)], look, line, show_dots=False)

    return _inline(title, plot, looks)


def _inline(title: str, plot: Any, looks: Sequence[tuple[str, str]]) -> str:
    """Returns a plot as an SVG element. `looks` has the CSS class and the colour of each series."""
    from pygal.etree import etree

    drawing = plot.render_tree().find("g")  # Without pygal's script, style and title.
    for index, (look, shade) in enumerate(looks):
        for group in drawing.iterfind(f".//g[@class='series serie-{index} color-{index}']"):
            group.attrib.update({"class": f"series {look}", "style": f"color:{shade}"})
    content = re.sub(
        r' xmlns[:\w]*="[^"]*"(?=[^<]*>)', "", etree.tostring(drawing, encoding="unicode")
    )  # lxml adds those.
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{content}</svg>'


def _dot(line: Line, axes: Axes, place: float, value: float, height: float) -> dict[str, Any]:
    """Returns a point with a tooltip, as pygal takes it."""
    label = _printable(line.label)
    return {"value": (float(place), float(height)), "label": f"{label}, {axes.unit} {place:.0f}: {value:.5g}"}


def _printable(text: str) -> str:
    """XML has no place for control characters."""
    return "".join(filter(str.isprintable, text))


def _thinned(points: np.ndarray) -> np.ndarray:
    """Returns the lowest and highest of `points` [count, 2] in each column of pixels, so that no spike is lost."""
    if len(points) <= 2 * _PIXEL_COLUMNS:
        return points
    columns = np.array_split(points, _PIXEL_COLUMNS)
    return np.concatenate([column[sorted({column[:, 1].argmin(), column[:, 1].argmax()})] for column in columns])


def _count(place: float) -> str:
    """Returns the label of a number of steps or tokens, such as 20k. A tick between two steps has none."""
    from pygal.formatters import human_readable

    return human_readable(place).replace("G", "B") if float(place).is_integer() else ""
