"""The report's charts. Each is drawn in every view, and switches that need no script show one of them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from MaxText.telemetry.charts import Axes, Line, chart, colour
from MaxText.telemetry.history import Run, by_tokenizer
from MaxText.telemetry.results import EMA, is_per_token, is_score

_OF_STEPS = {
    "Loss": "learning/loss",
    "Gradient norm, before clipping": "learning/raw_grad_norm",
    "Learning rate": "learning/current_learning_rate",
    "Tokens per second and device": "perf/per_device_tokens_per_sec",
}
_WITHOUT_NOISE = {"learning/current_learning_rate"}
_SMOOTHED_SHARE = 0.01  # Of a curve's points, on each side of the one that is smoothed.
_FLAT_SHARES = 0.02
_SWITCHES = {"tokens": "Tokens on the horizontal axis", "smooth": "Smoothing", "log": "Log scale"}

STYLE = "input + label { margin: 0 1.5em 0 .3em } .charts { margin-top: 1em }\n" + "".join(
    f"#{name}:checked ~ .charts .no-{name}, #{name}:not(:checked) ~ .charts .{name} {{ display: none }}\n"
    for name in _SWITCHES
)


class View(NamedTuple):
    """The state of each switch. None: it makes no difference to the chart."""

    tokens: bool
    smooth: bool | None
    log: bool | None

    @property
    def css_classes(self) -> str:
        return " ".join(name if on else f"no-{name}" for name, on in self._asdict().items() if on is not None)


def render(runs: Sequence[Run]) -> str:
    """Returns the switches and the charts. They need `STYLE` in the page."""
    switches = [
        f'<input type="checkbox" id="{name}"><label for="{name}">{text}</label>' for name, text in _SWITCHES.items()
    ]
    figures = [f'<div class="{view.css_classes}">{figure}</div>' for view, figure in _figures(runs) if figure]
    return f'{"".join(switches)}<div class="charts">{"".join(figures)}</div>'


def score_names(runs: Sequence[Run]) -> list[str]:
    """Returns the evaluations' metrics that any run has logged."""
    return list(dict.fromkeys(name for run in runs for name in run.metric_names if is_score(name)))


def smoothed(values: np.ndarray) -> np.ndarray:
    """Returns the mean of the finite values around each. The window is centred, so that the curve does not lag."""
    places = np.arange(len(values))
    reach = np.minimum(max(int(len(values) * _SMOOTHED_SHARE), 2), np.minimum(places, places[::-1]))
    finite = np.isfinite(values)
    sums = np.cumsum([0, *np.where(finite, values, 0)])
    counts = np.cumsum([0, *finite])
    starts = places - reach
    stops = places + reach + 1
    return np.where(finite, (sums[stops] - sums[starts]) / np.maximum(counts[stops] - counts[starts], 1), values)


def _figures(runs: Sequence[Run]) -> Iterator[tuple[View, str]]:
    scores = [name for name in score_names(runs) if not name.startswith(EMA)]
    titles = {"Evaluation loss" if name == "eval/avg_loss" else name: name for name in scores}
    for title, metric in (_OF_STEPS | titles).items():
        is_noisy = metric not in scores and metric not in _WITHOUT_NOISE
        views = itertools.product((False, True), (False, True) if is_noisy else (None,), (False, True))
        groups = by_tokenizer(runs) if is_per_token(metric) else [list(runs)]
        for view, group in itertools.product(itertools.starmap(View, views), groups):
            lines = [line for run in group for line in _lines(run, metric, colour(runs.index(run)), view)]
            own_title = f"{title}, with the tokenizer of {group[0].name}" if len(groups) > 1 else title
            yield view, chart(own_title, lines, _axes(view))
    for run in runs:
        for view in (View(False, None, None), View(True, None, None)):
            yield view, chart(f"Source shares of the tokens so far, in {run.name}", _shares(run, view), _axes(view))


def _lines(run: Run, metric: str, shade: str, view: View) -> Iterator[Line]:
    line = _line(run, run.name, shade, run.series(metric), view)
    if view.smooth and line.points:
        yield Line(line.label, shade, line.points, look="raw")
        places, values = np.array(line.points).T
        line = line._replace(points=list(zip(places.tolist(), smoothed(values).tolist(), strict=True)))
    yield line
    if metric.startswith("eval/"):
        points = run.series(EMA + metric.removeprefix("eval/"))
        yield Line(f"{run.name}, averaged", shade, _line(run, "", shade, points, view).points, look="average")


def _shares(run: Run, view: View) -> list[Line]:
    """Returns a line for each source of a data mixture, or none if the shares stay as they are."""
    lines = [
        _line(run, name, colour(index), shares, view)._replace(restarts=())
        for index, (name, shares) in enumerate(run.source_shares.items())
    ]
    # The first batches are too few to show the weights.
    settled = [[share for _, share in line.points[len(line.points) // 4 :]] for line in lines if line.points]
    return lines if any(np.ptp(shares) > _FLAT_SHARES for shares in settled) else []


def _line(run: Run, label: str, shade: str, points: Sequence[tuple[float, float]], view: View) -> Line:
    """Returns a curve with the run's marks, over steps or over tokens."""
    if not view.tokens:
        return Line(label, shade, points, run.restart_steps, run.phase_steps)
    tokens = run.tokens
    restarts = [tokens[step] for step in run.restart_steps if step in tokens]
    phases = [tokens[step] for step in run.phase_steps if step in tokens]
    return Line(label, shade, [(tokens[step], value) for step, value in points if step in tokens], restarts, phases)


def _axes(view: View) -> Axes:
    return Axes("tokens" if view.tokens else "step", bool(view.log))
