"""A sweep's results: results.csv, and the variants ranked by their mean over the seeds."""

import csv
import dataclasses
import io
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from etils import epath

from MaxText.experiments import output
from MaxText.experiments.runner import FINISHED, Result
from MaxText.experiments.runs import Outcome
from MaxText.store.run_store import RESULTS


def rows_of(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Returns a row for each trial. Only one that has finished has a loss and evaluations."""
    scores = dict.fromkeys(name for result in results if result.outcome for name in result.outcome.scores)
    rows = []
    for trial, status, outcome in results:
        row = trial.values | {"seed": trial.seed, "run": trial.name, "status": status}
        row |= dict.fromkeys(("parameters", "tokens", "flops", "loss", *scores))
        if outcome:
            row |= outcome.totals
        if outcome and status == FINISHED:
            row |= {"loss": outcome.loss} | outcome.scores
        rows.append(row)
    return rows


def write_results(folder: epath.Path, results: Sequence[Result]) -> None:
    rows = rows_of(results)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows(["" if value is None else output.as_text(value) for value in row.values()] for row in rows)
    output.write(folder / RESULTS, text.getvalue())


@dataclasses.dataclass(frozen=True)
class Standing:
    """One variant, over all its seeds."""

    results: Sequence[Result]
    figures: Sequence[float]  # Of each seed that has finished.

    @property
    def name(self) -> str:
        return self.results[0].trial.variant

    @property
    def values(self) -> dict[str, Any]:
        return self.results[0].trial.values

    @property
    def mean(self) -> float:
        """A variant is no better for the seeds that it has survived, so a single failure makes this infinite."""
        return statistics.fmean(self.figures) if len(self.figures) == len(self.results) else math.inf

    @property
    def status(self) -> str:
        failures = [result.status for result in self.results if result.status != FINISHED]
        if failures and len(failures) < len(self.results):
            return f"{failures[0]} in {len(failures)} of {len(self.results)} seeds"
        return failures[0] if failures else FINISHED


@dataclasses.dataclass(frozen=True)
class Ranking:
    """The variants, and the figure by which they are judged."""

    standings: Sequence[Standing]  # In the order of the sweep.
    measure: str
    objection: str  # Why no variant can be called the best, if none can.

    @classmethod
    def of(cls, results: Sequence[Result]) -> "Ranking":
        outcomes = finished(results)
        has_other_tokens = len({outcome.tokenizing for outcome in outcomes}) > 1
        by_bytes = has_other_tokens and all(outcome.bits_per_byte for outcome in outcomes)
        standings = []
        for _, group in itertools.groupby(results, lambda result: result.trial.variant):
            own = list(group)
            figures = [(by_bytes and outcome.bits_per_byte) or outcome.loss for outcome in finished(own)]
            standings.append(Standing(own, figures))
        measure = "loss" if all(outcome.losses for outcome in outcomes) else "training loss"
        objection = ""
        if has_other_tokens and not by_bytes:
            objection = "The trials have different tokenizers, so their losses cannot be compared. Add eval_sets."
        elif _are_scored_on_other_data(results):
            objection = "The trials were scored on different data. Give them all the same eval_sets."
        elif all(math.isinf(standing.mean) for standing in standings):
            objection = "No variant has finished with all its seeds."
        return cls(standings, "bits per byte" if by_bytes else measure, objection)

    @property
    def best_first(self) -> list[Standing]:
        return sorted(self.standings, key=lambda standing: standing.mean)

    def table(self, keys: Sequence[str]) -> tuple[list[str], list[list[str]]]:
        """Returns the heads and the rows of a table with these keys. It has a spread if there are several seeds."""
        has_seeds = len(self.standings[0].results) > 1
        rows = []
        for standing in self.standings:
            figures = standing.figures
            row = [output.brief(standing.values[key]) for key in keys]
            row.append(f"{standing.mean:.4f}" if math.isfinite(standing.mean) else "-")
            if has_seeds:
                row.append(f"{statistics.stdev(figures):.4f}" if len(figures) > 1 else "-")
            rows.append([*row, standing.status])
        return [*keys, self.measure, *["seed deviation"] * has_seeds, "status"], rows


def finished(results: Sequence[Result]) -> list[Outcome]:
    return [result.outcome for result in results if result.outcome and result.status == FINISHED]


def _are_scored_on_other_data(results: Sequence[Result]) -> bool:
    def data_of(result: Result) -> str:
        keys = result.trial.config.flat()
        names = ["grain_eval_files", "eval_sets", "eval_holdout_fraction", "max_eval_tokens", "eval_steps"]
        if keys["eval_holdout_fraction"] or keys["eval_interval"] <= 0:
            names += ["grain_train_files", "hf_path", "dataset_name"]
            keys["data_mixture"] = [source["files"] for source in keys["data_mixture"] if source["weight"]]
            names.append("data_mixture")
        return repr([keys[name] for name in names] + [keys["eval_interval"] > 0])

    return len(set(map(data_of, results))) > 1
