"""The pages of a sweep and of a forecast."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from MaxText.experiments import output
from MaxText.experiments.law import Fit, Rung
from MaxText.experiments.table import Ranking, Standing, rows_of
from MaxText.telemetry import report
from MaxText.telemetry.charts import Series, colour, scatter

PAGE = "report.html"
START = report.START
_LOGARITHMIC_SPAN = 4  # Values that differ by this factor or more get a log axis.
_MOST_CURVES = 8


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def of_sweep(name: str, ranking: Ranking, findings: Sequence[str]) -> str:
    keys = list(ranking.standings[0].values)
    figures = [_against(title, value_of, ranking) for title, value_of in _dials(ranking)]
    rows = rows_of([result for standing in ranking.standings for result in standing.results])
    heads = [head for head in rows[0] if head not in (*keys, "seed")]
    note = "A dot is a trial. The line joins the best variant with each value, as the mean of its seeds."
    return report.page(
        f"Sweep {name}",
        f'{_paragraphs(findings)}{report.table(*ranking.table(keys))}<div class="charts">{"".join(figures)}</div>'
        + (f'<p class="note">{note} A ring is a trial that did not finish.</p>' if figures else "")
        + f"<h2>Trials</h2>{report.table(heads, ([_cell(row[head]) for head in heads] for row in rows))}",
    )


def of_forecast(name: str, fit: Fit, result: Mapping[str, Any], findings: Sequence[str]) -> str:
    target = Rung(result["parameters"], result["tokens"], result["loss"])
    held_out = [
        [
            *map(_cell, (round(rung.parameters), round(rung.tokens), rung.loss, predicted)),
            f"{predicted / rung.loss - 1:+.1%}",
        ]
        for rung, predicted, _ in fit.checks
    ]
    return report.page(
        f"Forecast from {name}",
        f'{_paragraphs(findings)}<div class="charts">{_law(fit, target, result["interval"])}{_errors(fit)}</div>'
        '<p class="note">A dot is a run, and a line is the law at one size. The dashed line is the law at the '
        "target's tokens per parameter. It ends in the forecast and its interval.</p><h2>Held-out runs</h2>"
        "<p>The law was fitted once without the largest model, and once without the runs with the most compute.</p>"
        + report.table(("Parameters", "Tokens", "Loss", "Predicted", "Error"), held_out),
    )


def _paragraphs(findings: Sequence[str]) -> str:
    """Indented lines, such as a command, keep their form."""
    parts = []
    for finding in findings:
        text, _, indented = finding.partition("\n  ")
        parts.append(f"<p>{escape(text)}</p>")
        if indented:
            parts.append("<pre>{}</pre>".format(escape(indented.replace("\n  ", "\n"))))
    return "".join(parts)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    if isinstance(value, int):
        return f"{value:,}" if value < 1e13 else f"{value:.3e}"
    return "-" if value is None else str(value)


def _dials(ranking: Ranking) -> Iterator[tuple[str, Callable[[Standing], Any]]]:
    """Yields what the variants differ in. A mixture of the same sources has a dial for each."""
    for key in ranking.standings[0].values:
        if key != "data_mixture":
            yield key, functools.partial(_value, key)
            continue
        names = {source["name"] for standing in ranking.standings for source in standing.values[key]}
        for name in sorted(names):
            yield f"share of {name}", functools.partial(_share, name)


def _value(key: str, standing: Standing) -> Any:
    return standing.values[key]


def _share(name: str, standing: Standing) -> float:
    weights = {source["name"]: source["weight"] for source in standing.values["data_mixture"]}
    return round(weights.get(name, 0) / (sum(weights.values()) or 1), 3)


def _against(title: str, value_of: Callable[[Standing], Any], ranking: Ranking) -> str:
    values = [value_of(standing) for standing in ranking.standings]
    is_logarithmic = False
    if all(map(is_number, values)):
        places = values
        ticks = {value: f"{value:g}" for value in values}
        is_logarithmic = not title.startswith("share") and 0 < _LOGARITHMIC_SPAN * min(values) <= max(values)
    else:
        labels = list(dict.fromkeys(map(output.brief, values)))
        places = [labels.index(output.brief(value)) for value in values]
        ticks = dict(enumerate(labels))
    dots, failed = [], []
    best: dict[float, float] = {}
    for place, standing in zip(places, ranking.standings, strict=True):
        dots += [(place, figure, standing.name) for figure in standing.figures]
        if len(standing.figures) < len(standing.results):
            failed.append((place, standing.name))
        best[place] = min(best.get(place, math.inf), standing.mean)
    if not dots:
        return ""
    top = max(figure for _, figure, _ in dots)
    series = [
        Series("", colour(0), dots),
        Series("", colour(3), [(place, top, f"{name}: did not finish") for place, name in failed], "not-finite"),
    ]
    if not title.startswith("share"):  # There, each mixture has its own value, and a line would only zigzag.
        series.append(
            Series(
                "", colour(1), [(place, mean, "") for place, mean in sorted(best.items()) if mean < math.inf], "curve"
            )
        )
    return scatter(f"{ranking.measure.capitalize()} against {title}", title, series, is_logarithmic, ticks)


def _law(fit: Fit, target: Rung, interval: Sequence[float]) -> str:
    series = []
    sizes = sorted({rung.parameters for rung in fit.rungs})
    for index, size in enumerate(sizes):
        own = [rung for rung in fit.rungs if rung.parameters == size]
        label = f"{size:,.0f} parameters" if len(sizes) <= _MOST_CURVES else ""
        series.append(Series(label, colour(index), [(_flops(rung), rung.loss, _about(rung)) for rung in own]))
        along = [
            Rung(size, tokens, fit.law.loss(size, tokens)) for tokens in np.geomspace(own[0].tokens, own[-1].tokens, 12)
        ]
        series.append(Series("", colour(index), [(_flops(rung), rung.loss, "") for rung in along], "curve"))
    least = min(rung.compute for rung in (*fit.rungs, target))
    scales = np.sqrt(np.geomspace(least / target.compute, 1, 24))
    ray = [(scale * target.parameters, scale * target.tokens) for scale in scales]
    dashed = [(6 * parameters * tokens, fit.law.loss(parameters, tokens), "") for parameters, tokens in ray]
    series += [
        Series("", "currentColor", dashed, "average"),
        Series("", "currentColor", [(_flops(target), bound, "") for bound in interval], "curve"),
        Series("forecast", "currentColor", [(_flops(target), target.loss, _about(target))]),
    ]
    return scatter("Loss against compute", "6 x parameters x tokens", series, logarithmic=True)


def _errors(fit: Fit) -> str:
    fitted = [(_flops(rung), 100 * (fit.law.loss(*rung[:2]) / rung.loss - 1), _about(rung)) for rung in fit.rungs]
    held = [(_flops(check.rung), 100 * math.expm1(check.error), _about(check.rung)) for check in fit.checks]
    series = [Series("in the fit", colour(7), fitted), Series("held out", colour(3), held)]
    return scatter("Error of the law, in percent", "6 x parameters x tokens", series, logarithmic=True)


def _flops(rung: Rung) -> float:
    return 6 * rung.compute


def _about(rung: Rung) -> str:
    return f"{rung.parameters:,.0f} parameters, {rung.tokens:,.0f} tokens"
