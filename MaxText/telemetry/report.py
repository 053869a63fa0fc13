"""One HTML page on one or more runs. It has no script, and loads nothing."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from MaxText.telemetry import charts
from MaxText.telemetry.charts import Line, chart, colour, legend
from MaxText.telemetry.goodput import USES, Event, Goodput

_CHARTS = {
    "Loss": "learning/loss",
    "Evaluation loss": "eval/avg_loss",
    "Gradient norm, before clipping": "learning/raw_grad_norm",
    "Learning rate": "learning/current_learning_rate",
    "Tokens per second and device": "perf/per_device_tokens_per_sec",
}
_TOKENS = "data/tokens"  # The tokens so far. `data/tokens/NAME` counts those of one source.
_USE_COLOURS = dict(zip(USES, map(colour, (2, 0, 4, 1, 5, 3, 7, 6)), strict=True))
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 1em 2em }
.note { font-size: .85em; margin: .2em 0 }
.bar { display: flex; height: 22px; margin: .2em 0 .8em; border-radius: 3px; overflow: hidden }
.table { overflow-x: auto; margin: .6em 0 } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2em 1.4em .2em 0; min-width: 4em }
tr { border-bottom: 1px solid #8883 } td:first-child { white-space: nowrap }
"""


@dataclasses.dataclass
class Run:
    """What the page shows of one run: its metrics.jsonl, events.jsonl and config.yml."""

    name: str
    records: list[dict[str, Any]]
    events: list[Event]
    keys: dict[str, Any]

    @functools.cached_property
    def goodput(self) -> Goodput:
        return Goodput.of(self.events)

    @functools.cached_property
    def attempts(self) -> list[list[Event]]:
        """The events of each attempt. The first of them is its start."""
        attempts: list[list[Event]] = []
        for event in self.events:
            if event["event"] == "start":
                attempts.append([])
            if attempts:
                attempts[-1].append(event)
        return attempts

    @property
    def restart_steps(self) -> list[int]:
        return [events[0]["step"] for events in self.attempts[1:]]

    def series(self, metric: str) -> list[tuple[float, float]]:
        """Returns a metric's (step, value) pairs."""
        return [(record["step"], record[metric]) for record in self.records if metric in record]

    def total(self, metric: str) -> float:
        return sum(value for _, value in self.series(metric))


def render(runs: Sequence[Run], defaults: dict[str, Any]) -> str:
    """Returns the page. Keys that are at their `defaults` in every run are folded away."""
    title = escape(", ".join(run.name for run in runs))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}{charts.STYLE}</style></head><body><h1>{title}</h1>\n{_summary(runs)}\n"
        f'<h2>Curves</h2><div class="charts">{"".join(_charts(runs))}</div>'
        '<p class="note">A dashed line is a restart. A ring is a value that was not finite.</p>\n'
        f"<h2>Goodput</h2>{_goodput(runs)}\n<h2>Starts and restarts</h2>{_attempts(runs)}\n"
        f"<h2>Configuration</h2>{_configuration(runs, defaults)}\n</body></html>\n"
    )


def _summary(runs: Sequence[Run]) -> str:
    heads = ("Run", "Steps", "Tokens", "Last loss", "Last eval loss", "Skipped updates", "Restarts", "Goodput")
    return _table(heads, [_summary_row(run) for run in runs])


def _summary_row(run: Run) -> list[str]:
    losses = run.series("learning/loss")
    eval_losses = run.series("eval/avg_loss")
    return [
        run.name,
        f"{losses[-1][0] + 1:,.0f}" if losses else "0",
        f"{run.total('learning/total_weights'):,.0f}",
        f"{losses[-1][1]:.4f}" if losses else "-",
        f"{eval_losses[-1][1]:.4f}" if eval_losses else "-",
        f"{run.total('learning/skipped'):.0f}",
        str(len(run.restart_steps)) if run.attempts else "-",
        f"{run.goodput.fraction:.1%}" if run.attempts else "-",
    ]


def _charts(runs: Sequence[Run]) -> Iterable[str]:
    for title, metric in _CHARTS.items():
        lines = [Line(run.name, colour(index), run.series(metric), run.restart_steps) for index, run in enumerate(runs)]
        yield chart(title, lines)
    for run in runs:
        yield chart(f"Source shares of the tokens so far, in {run.name}", _source_shares(run))


def _source_shares(run: Run) -> list[Line]:
    """Returns a line for each source of a data mixture."""
    prefix = f"{_TOKENS}/"
    metrics = sorted({name for record in run.records for name in record if name.startswith(prefix)})
    totals = dict(run.series(_TOKENS))
    lines = []
    for index, metric in enumerate(metrics):
        shares = [(step, tokens / totals[step]) for step, tokens in run.series(metric) if totals.get(step)]
        lines.append(Line(metric.removeprefix(prefix), colour(index), shares))
    return lines


def _goodput(runs: Sequence[Run]) -> str:
    logged = [run for run in runs if run.attempts]
    if not logged:
        return "<p>No event log was kept, as enable_goodput_recording=false asks.</p>"
    labels = [use.replace("_", " ") for use in USES]
    bars = "".join(_goodput_bar(run) for run in logged)
    key = legend(list(zip(labels, _USE_COLOURS.values(), strict=True)))
    rows = [[run.name, *map(_duration, run.goodput.seconds.values())] for run in logged]
    return bars + key + _table(["Run", *map(str.capitalize, labels)], rows)


def _goodput_bar(run: Run) -> str:
    total = sum(run.goodput.seconds.values()) or 1
    parts = [
        f'<span style="width:{seconds / total:.3%};background:{_USE_COLOURS[use]}" title="{use}"></span>'
        for use, seconds in run.goodput.seconds.items()
    ]
    return f'<div>{escape(run.name)}</div><div class="bar">{"".join(parts)}</div>'


def _attempts(runs: Sequence[Run]) -> str:
    rows = [_attempt_row(run, events) for run in runs for events in run.attempts]
    return _table(("Run", "Began (UTC)", "Hosts", "Start-up", "First step", "Steps run", "End"), rows)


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
    return f"failed: {end['reason']}" if end["outcome"] == "failed" else end["outcome"]


def _configuration(runs: Sequence[Run], defaults: dict[str, Any]) -> str:
    def table(keys: Iterable[str]) -> str:
        rows = ([key, *(_value(run.keys[key]) if key in run.keys else "-" for run in runs)] for key in keys)
        return _table(["Key", *(run.name for run in runs)], rows)

    keys = list(dict.fromkeys(key for run in runs for key in run.keys))
    unusual = [key for key in keys if any(key in run.keys and run.keys[key] != defaults.get(key) for run in runs)]
    rest = table(key for key in keys if key not in unusual)
    return f"{table(unusual)}<details><summary>Keys at their defaults</summary>{rest}</details>"


def _table(heads: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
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
