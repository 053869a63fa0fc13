"""One HTML page on one or more runs. It has no script, and loads nothing."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from MaxText.telemetry.charts import Line, chart, colour, legend
from MaxText.telemetry.goodput import USES, Event, Goodput

_CHARTS = {
    "Loss": "learning/loss",
    "Evaluation loss": "eval/avg_loss",
    "Gradient norm, before clipping": "learning/raw_grad_norm",
    "Learning rate": "learning/current_learning_rate",
    "Tokens per second and device": "perf/per_device_tokens_per_sec",
}
_TOKENS = "data/tokens"  # So far, in all and from each source.
_USE_COLOURS = dict(zip(USES, map(colour, (2, 0, 4, 1, 5, 3, 7, 6)), strict=True))
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 1120px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.15em; margin-top: 1.8em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 1em 2em }
figure { margin: 0 } figcaption { font-weight: 600 }
svg text { fill: currentColor; font-size: 11px; opacity: .75 }
polyline { fill: none; stroke-width: 1.4; stroke-linejoin: round }
.grid { stroke: #8883 } .restart { stroke-dasharray: 3 4; opacity: .6 } .broken { stroke-width: 1.5 }
.legend, .note { font-size: .85em; margin: .2em 0 } .legend span { margin-right: 1.2em }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px }
.bar { display: flex; height: 22px; margin: .2em 0 .8em; border-radius: 3px; overflow: hidden }
.table { overflow-x: auto; margin: .6em 0 } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2em 1.4em .2em 0; min-width: 4em }
tr { border-bottom: 1px solid #8883 } td:first-child { white-space: nowrap }
"""


@dataclasses.dataclass
class Run:
    name: str
    records: list[dict[str, Any]]
    events: list[Event]
    keys: dict[str, Any]

    @functools.cached_property
    def goodput(self) -> Goodput:
        return Goodput.of(self.events)

    @functools.cached_property
    def starts(self) -> list[int]:
        """Where each attempt begins in `events`."""
        return [index for index, event in enumerate(self.events) if event["event"] == "start"]

    def series(self, metric: str) -> list[tuple[float, float]]:
        return [(record["step"], record[metric]) for record in self.records if metric in record]


def render(runs: Sequence[Run], defaults: dict[str, Any]) -> str:
    title = escape(", ".join(run.name for run in runs))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>\n{_summary(runs)}\n"
        f'<h2>Curves</h2><div class="charts">{"".join(_charts(runs))}</div>'
        '<p class="note">A dashed line is a restart. A cross is a value that was not finite.</p>\n'
        f"<h2>Goodput</h2>{_goodput(runs)}\n<h2>Starts and restarts</h2>{_attempts(runs)}\n"
        f"<h2>Configuration</h2>{_configuration(runs, defaults)}\n</body></html>\n"
    )


def _summary(runs: Sequence[Run]) -> str:
    def row(run: Run) -> list[str]:
        losses, evaluations = run.series("learning/loss"), run.series("eval/avg_loss")
        total = {
            name: sum(value for _, value in run.series(f"learning/{name}")) for name in ("total_weights", "skipped")
        }
        return [
            run.name,
            f"{losses[-1][0] + 1:,.0f}" if losses else "0",
            f"{total['total_weights']:,.0f}",
            *(f"{series[-1][1]:.4f}" if series else "-" for series in (losses, evaluations)),
            f"{total['skipped']:.0f}",
            *([str(len(run.starts) - 1), f"{run.goodput.fraction:.1%}"] if run.starts else ["-", "-"]),
        ]

    heads = "Run", "Steps", "Tokens", "Last loss", "Last eval loss", "Skipped updates", "Restarts", "Goodput"
    return _table(heads, map(row, runs))


def _charts(runs: Sequence[Run]) -> Iterable[str]:
    restarts = [[run.events[index]["step"] for index in run.starts[1:]] for run in runs]
    for title, metric in _CHARTS.items():
        yield chart(title, [Line(run.name, colour(i), run.series(metric), restarts[i]) for i, run in enumerate(runs)])
    for run in runs:
        names = sorted({name for record in run.records for name in record if name.startswith(_TOKENS + "/")})
        totals, lines = dict(run.series(_TOKENS)), []
        for index, name in enumerate(names):
            shares = [(step, tokens / totals[step]) for step, tokens in run.series(name) if totals.get(step)]
            lines.append(Line(name.removeprefix(_TOKENS + "/"), colour(index), shares))
        yield chart(f"Source shares of the tokens so far, in {run.name}", lines)


def _goodput(runs: Sequence[Run]) -> str:
    if not (logged := [run for run in runs if run.starts]):
        return "<p>No event log was kept, as enable_goodput_recording=false asks.</p>"
    labels, bars = [use.replace("_", " ") for use in USES], []
    for run in logged:
        total = sum(run.goodput.seconds.values()) or 1
        parts = (
            f'<span style="width:{seconds / total:.3%};background:{_USE_COLOURS[use]}" title="{use}"></span>'
            for use, seconds in run.goodput.seconds.items()
        )
        bars.append(f'<div>{escape(run.name)}</div><div class="bar">{"".join(parts)}</div>')
    rows = ([run.name, *map(_duration, run.goodput.seconds.values())] for run in logged)
    key = legend(list(zip(labels, _USE_COLOURS.values(), strict=True)))
    return "".join(bars) + key + _table(["Run", *map(str.capitalize, labels)], rows)


def _attempts(runs: Sequence[Run]) -> str:
    rows = []
    for run in runs:
        for begin, end in zip(run.starts, [*run.starts[1:], None], strict=False):
            start, *rest = run.events[begin:end]
            ending = next((event for event in rest if event["event"] == "end"), None)
            outcome = "killed" if end else "running, or killed"
            if ending:
                outcome = f"failed: {ending['reason']}" if ending["outcome"] == "failed" else ending["outcome"]
            began = datetime.datetime.fromtimestamp(start["time"] - start["seconds"], datetime.UTC)
            count = sum(event["event"] == "step" for event in rest)
            cells = start["hosts"], _duration(start["seconds"]), f"{start['step']:,}", f"{count:,}", outcome
            rows.append([run.name, f"{began:%Y-%m-%d %H:%M:%S}", *cells])
    return _table(("Run", "Began (UTC)", "Hosts", "Start-up", "First step", "Steps run", "End"), rows)


def _configuration(runs: Sequence[Run], defaults: dict[str, Any]) -> str:
    def table(keys: Iterable[str]) -> str:
        rows = ([key, *(_value(run.keys[key]) if key in run.keys else "-" for run in runs)] for key in keys)
        return _table(["Key", *(run.name for run in runs)], rows)

    keys = list(dict.fromkeys(key for run in runs for key in run.keys))
    unusual = [key for key in keys if any(key in run.keys and run.keys[key] != defaults.get(key) for run in runs)]
    rest = table(key for key in keys if key not in unusual)
    return f"{table(unusual)}<details><summary>Keys at their defaults</summary>{rest}</details>"


def _table(heads: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    """Every cell is text, whatever it holds."""
    head = "".join(f"<th>{escape(text)}</th>" for text in heads)
    body = "".join(f"<tr>{''.join(f'<td>{escape(str(cell))}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
