"""Trains every variant with every seed, and says which did best."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from MaxText import console
from MaxText.errors import Refusal
from MaxText.experiments import mixtures, output, pages, runner, table, trials
from MaxText.experiments.runner import UNFINISHED, Result
from MaxText.experiments.table import Ranking
from MaxText.pyconfig import Config, Request, Trait, keys_with, load
from MaxText.run.config import config_for_training
from MaxText.store.run_store import RESULTS

_USED = ("sweep", "sweep_seeds", "sweep_mixtures", "sweep_trial")
_USED_FOR_MIXTURES = ("target_tokens", "mixture_max_epochs")


def sweep(request: Request) -> list[dict[str, Any]]:
    """Trains or resumes the sweep, and returns the rows of results.csv."""
    config = load(request)
    keys = config.experiments
    output.check_keys(config, "this sweep", _USED + (_USED_FOR_MIXTURES if keys.sweep_mixtures else ()))
    if not keys.is_sweep and "sweep_seeds" not in config.given:
        raise Refusal("Nothing is swept. Add 'sweep={KEY: [VALUES]}', sweep_seeds=N or sweep_mixtures=N.")
    folder = trials.folder_of(config)
    variants = _variants(config)
    devices = runner.start_devices(config)
    base = _base(request, config, variants)
    for key in keys.grid.keys() & request.overrides.keys():
        console.say(f"note: the values of sweep replace {key}={output.brief(request.overrides[key])}.")
    shared = trials.shared_tokenizer(base, variants)
    planned = trials.plan(request, base, variants, shared)
    search = mixtures.Search.of(base, planned[0], len(devices)) if keys.sweep_mixtures else None

    def on_progress(results: list[Result]) -> None:
        if keys.sweep_trial < 0 or _are_over(results):  # A job of an array knows no more than it has just read.
            table.write_results(folder, results)

    results = runner.run_trials(planned, on_progress, keys.sweep_trial)
    if not _are_over(results):
        console.say(f"The job that ends last writes {folder / RESULTS}.")
        return table.rows_of(results)

    ranking = Ranking.of(results)
    console.say("")
    output.say_table(*ranking.table(list(planned[0].values)))
    findings = _findings(ranking, config)
    for line in findings:
        console.say(line)
    warnings = [ranking.objection] if ranking.objection else list(_edges(ranking, config))
    for line in warnings:
        console.warn(line)
    if search:
        proposal = search.propose(results, request, config, shared)
        findings += proposal
        for line in proposal:
            console.say(line)
    output.write(folder / pages.PAGE, pages.of_sweep(config.run.run_name, ranking, findings + warnings))
    console.say(f"Wrote {folder / RESULTS} and {folder / pages.PAGE}")
    return table.rows_of(results)


def requests_of_variants(request: Request) -> list[Request]:
    """Returns one run's request for each variant, so that `launch` can check them before it submits the sweep."""
    config = load(request)
    planned = trials.plan(request, config, _variants(config), {})
    return [trial.request for trial in planned[:: config.experiments.sweep_seeds]]


def _variants(config: Config) -> list[trials.Variant]:
    return mixtures.draw(config) if config.experiments.sweep_mixtures else trials.variants_of_sweep(config)


def _base(request: Request, config: Config, variants: Sequence[trials.Variant]) -> Config:
    """Returns the keys that the variants start from. Where only they name the data, this is not the demo."""
    with console.showing_only(lambda line: line.startswith("***")):
        if not variants[0].keys.keys() & {"model_name", "load_parameters_path", *keys_with(Trait.NAMES_DATA)}:
            return config_for_training(request, resumes=False)
        first = config_for_training(request.imposing(variants[0].keys), resumes=False)
    written = config.flat()
    return first.replace(**{key: written[key] for key in variants[0].keys})


def _are_over(results: Sequence[Result]) -> bool:
    return all(result.status != UNFINISHED for result in results)


def _findings(ranking: Ranking, config: Config) -> list[str]:
    if ranking.objection or len(ranking.standings) == 1:
        return []
    best, second, *_ = ranking.best_first
    words = [f"{key}={output.as_text(value)}" for key, value in best.values.items()]
    if config.experiments.sweep_mixtures:
        words = [output.brief(best.values["data_mixture"])]
    lines = [f"Best: {shlex.join(words) if len(words) > 1 else words[0]}, with {ranking.measure} {best.mean:.4f}"]
    if second.status == runner.FINISHED and ranking.measure != "training loss":
        runs = ",".join(output.as_text([f"{config.run.run_name}/{each.name}"])[1:-1] for each in (second, best))
        command = ["maxloom", "compare", f"compare_runs=[{runs}]"]
        if "base_output_directory" in config.changed():
            command.append(f"base_output_directory={config.run.base_output_directory}")
        lines.append(f"To see whether it beats the second by more than noise:\n  {shlex.join(command)}")
    return lines


def _edges(ranking: Ranking, config: Config) -> Iterator[str]:
    """Yields a warning for each numeric key of the grid whose best value is its lowest or its highest."""
    if not config.experiments.grid:
        return
    for key, best in ranking.best_first[0].values.items():
        tried = {standing.values[key] for standing in ranking.standings if pages.is_number(standing.values[key])}
        if key in trials.SEED_KEYS or not pages.is_number(best) or len(tried) < 2:
            continue
        if best == max(tried):
            yield f"The best {key}, {best:g}, lies at the edge of the grid. Add higher values, and run it again."
        elif best == min(tried) and best > 0:
            yield f"The best {key}, {best:g}, lies at the edge of the grid. Add lower values, and run it again."
