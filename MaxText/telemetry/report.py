"""One HTML page on one or more runs. It has no script, and loads nothing."""

import datetime
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

from MaxText.telemetry import charts
from MaxText.telemetry.charts import Axes, Line, chart, colour, legend
from MaxText.telemetry.goodput import USES, Event
from MaxText.telemetry.history import SPIKE, TOKENS, Run, by_tokenizer, replay_command
from MaxText.telemetry.results import EMA, is_per_token, is_score

START = rb"<!doctype html>.*Content-Security-Policy.*<title>"  # How each such page begins.

_MOST_NAMED = 4  # In the title.
_USE_COLOURS = dict(zip(USES, map(colour, (2, 0, 4, 1, 5, 3, 7, 6)), strict=True))
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 1em 2em }
.note { font-size: .85em; margin: .2em 0 }
.bar { display: flex; height: 22px; margin: .2em 0 .8em; border-radius: 3px; overflow: hidden }
.table { overflow-x: auto; margin: .6em 0 } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2em 1.4em .2em 0; min-width: 7em }
pre { white-space: pre-wrap; background: #8882; padding: .6em .8em; border-radius: 3px }
.samples td { white-space: pre-wrap }
tr { border-bottom: 1px solid #8883 } td:first-child { white-space: nowrap }
"""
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


def _curves(runs: Sequence[Run]) -> str:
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


def page(title: str, body: str) -> str:
    """Returns a whole page. The title is text, and the body HTML."""
    title = escape(title)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}{charts.STYLE}{STYLE}</style></head>"
        f"<body><h1>{title}</h1>\n{body}\n</body></html>\n"
    )


def render(runs: Sequence[Run], defaults: dict[str, Any]) -> str:
    """Returns the page on some runs. Keys that are at their `defaults` in every run are folded away."""
    return page(
        ", ".join(run.name for run in runs) if len(runs) <= _MOST_NAMED else f"{len(runs)} runs",
        f"{_summary(runs)}\n{_differences(runs, defaults)}<h2>Curves</h2>{_curves(runs)}"
        '<p class="note">An upright line is a restart if it is dashed, and a new phase if it is dotted. A dashed curve '
        "is that of the weights' moving average. A ring is a value that was not finite.</p>\n"
        f"{_spikes(runs)}{_evaluations(runs)}{_sources(runs)}"
        f"<h2>Goodput</h2>{_goodput(runs)}\n<h2>Starts and restarts</h2>{_attempts(runs)}\n"
        f"<h2>Configuration</h2>{_configuration(runs, defaults)}",
    )


def _summary(runs: Sequence[Run]) -> str:
    heads = ("Run", "Steps", "Tokens", "Last loss", "Last eval loss", "Skipped updates", "Restarts", "Goodput")
    tables = [table(heads, map(_summary_row, group)) for group in by_tokenizer(runs)]
    if len(tables) > 1:
        tables.append(
            "<p>These runs have different tokenizers, so their losses per token cannot be compared, and are shown "
            "apart. Bits per byte can be: evaluate the runs on the same eval_sets.</p>"
        )
    return "".join(tables)


def _summary_row(run: Run) -> list[str]:
    losses = run.series("learning/loss")
    eval_losses = run.series("eval/avg_loss")
    return [
        run.name,
        f"{losses[-1][0] + 1:,.0f}" if losses else "0",
        f"{max(run.tokens.values(), default=0):,.0f}",
        f"{losses[-1][1]:.4f}" if losses else "-",
        f"{eval_losses[-1][1]:.4f}" if eval_losses else "-",
        f"{run.total('learning/skipped'):.0f}",
        str(len(run.restart_steps)) if run.attempts else "-",
        f"{run.goodput.fraction:.1%}" if run.attempts else "-",
    ]


def _spikes(runs: Sequence[Run]) -> str:
    """Returns each loss spike, also those that were rolled back, with the command that shows its documents."""
    rows = []
    for run in runs:
        losses = dict(run.series("learning/loss"))
        outcomes = dict.fromkeys((int(step) for step, _ in run.series(SPIKE)), "went on")
        outcomes |= {event["step"]: "rolled back" for event in run.events if event.get("outcome") == "rolled back"}
        for step, outcome in sorted(outcomes.items()):
            loss = f"{losses[step]:.4f}" if step in losses else "-"
            rows.append([run.name, f"{step:,}", loss, outcome, f"{replay_command(run.keys)}{step}"])
    if not rows:
        return ""
    return f"<h2>Loss spikes</h2>{table(('Run', 'Step', 'Loss', 'The run', 'To see its documents'), rows)}\n"


def _evaluations(runs: Sequence[Run]) -> str:
    """Returns each run's latest value of every score, and its latest samples."""
    groups = by_tokenizer(runs)
    if len(groups) == 1:
        page = _scores(runs, score_names(runs))
    else:
        page = _scores(runs, itertools.filterfalse(is_per_token, score_names(runs)))
        page += "".join(_scores(group, filter(is_per_token, score_names(group))) for group in groups)
    samples = [
        [run.name, f"{sample['step']:,}", sample["prompt"], sample["completion"]]
        for run in runs
        for sample in run.samples
        if sample["step"] == run.samples[-1]["step"]
    ]
    if samples:
        page += f'<div class="samples">{table(("Run", "Step", "Prompt", "Completion"), samples)}</div>'
    return f"<h2>Latest evaluation</h2>{page}\n" if page else ""


def _scores(runs: Sequence[Run], names: Iterable[str]) -> str:
    rows = [[name, *(_latest(run, name) for run in runs)] for name in names]
    return table(["Metric", *(run.name for run in runs)], rows) if rows else ""


def _sources(runs: Sequence[Run]) -> str:
    """Returns each source's share of all the tokens of each run."""
    names = sorted({name for run in runs for name, shares in run.source_shares.items() if shares})

    def share(run: Run, name: str) -> str:
        """A paused source logs nothing, so its last count is taken."""
        counts = run.series(f"{TOKENS}/{name}")
        return f"{counts[-1][1] / max(run.tokens.values()):.1%}" if run.source_shares.get(name) else "-"

    rows = [[name, *(share(run, name) for run in runs)] for name in names]
    return f"<h2>Sources</h2>{table(['Source', *(run.name for run in runs)], rows)}\n" if rows else ""


def _latest(run: Run, metric: str) -> str:
    series = run.series(metric)
    return f"{series[-1][1]:,.4f} (step {series[-1][0]:,.0f})" if series else "-"


def _differences(runs: Sequence[Run], defaults: dict[str, Any]) -> str:
    """A key that a run lacks is newer than that run, which then worked as the default does."""
    if len(runs) == 1:
        return ""
    keys = [key for key in _all_keys(runs) if key != "run_name"]
    differing = [key for key in keys if len({_value(run.keys.get(key, defaults.get(key))) for run in runs}) > 1]
    listed = _key_table(runs, differing) if differing else "<p>There are none.</p>"
    return f"<h2>Keys in which the runs differ</h2>{listed}\n"


def _goodput(runs: Sequence[Run]) -> str:
    logged = [run for run in runs if run.attempts]
    if not logged:
        return "<p>No event log was kept, as enable_goodput_recording=false asks.</p>"
    labels = [use.replace("_", " ") for use in USES]
    bars = "".join(_goodput_bar(run) for run in logged)
    key = legend(list(zip(labels, _USE_COLOURS.values(), strict=True)))
    rows = [[run.name, *map(_duration, run.goodput.seconds.values())] for run in logged]
    return bars + key + table(["Run", *map(str.capitalize, labels)], rows)


def _goodput_bar(run: Run) -> str:
    total = sum(run.goodput.seconds.values()) or 1
    parts = [
        f'<span style="width:{seconds / total:.3%};background:{_USE_COLOURS[use]}" title="{use}"></span>'
        for use, seconds in run.goodput.seconds.items()
    ]
    return f'<div>{escape(run.name)}</div><div class="bar">{"".join(parts)}</div>'


def _attempts(runs: Sequence[Run]) -> str:
    rows = [_attempt_row(run, events) for run in runs for events in run.attempts]
    return table(("Run", "Began (UTC)", "Hosts", "Start-up", "First step", "Steps run", "End"), rows)


def _attempt_row(run: Run, events: Sequence[Event]) -> list[str]:
    start = events[0]
    began = datetime.datetime.fromtimestamp(start["time"] - start["seconds"], datetime.UTC)
    steps_run = [event for event in events if event["event"] == "step"]
    return [
        run.name,
        f"{began:%Y-%m-%d %H:%M:%S}",
        str(start["hosts"]),
        _duration(start["seconds"]),
        f"{start['step']:,}",
        f"{len(steps_run):,}",
        _outcome(events, is_latest=events is run.attempts[-1]),
    ]


def _outcome(events: Sequence[Event], is_latest: bool) -> str:
    """Returns how an attempt ended."""
    end = next((event for event in events if event["event"] == "end"), None)
    if end is None:
        return "running, or killed" if is_latest else "killed"
    if end["outcome"] in ("failed", "rolled back"):
        return f"{end['outcome']}: {end['reason']}"
    return end["outcome"]


def _configuration(runs: Sequence[Run], defaults: dict[str, Any]) -> str:
    keys = _all_keys(runs)
    unusual = [key for key in keys if any(key in run.keys and run.keys[key] != defaults.get(key) for run in runs)]
    rest = _key_table(runs, [key for key in keys if key not in unusual])
    return f"{_key_table(runs, unusual)}<details><summary>Keys at their defaults</summary>{rest}</details>"


def _all_keys(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.keys))


def _key_table(runs: Sequence[Run], keys: Iterable[str]) -> str:
    rows = ([key, *(_value(run.keys[key]) if key in run.keys else "-" for run in runs)] for key in keys)
    return table(["Key", *(run.name for run in runs)], rows)


def table(heads: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """Returns an HTML table. Every cell is shown as text, whatever it holds."""
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    body = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
