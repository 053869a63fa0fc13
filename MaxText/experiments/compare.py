"""Says whether one run, or one folder of seeds, is better than another by more than noise."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from MaxText import console
from MaxText.errors import Refusal
from MaxText.evaluation import by_document
from MaxText.evaluation.of_weights import config_for_evaluation
from MaxText.experiments import output, runner
from MaxText.experiments.pairing import other_data, pair
from MaxText.experiments.runs import Outcome, find_runs, read_run
from MaxText.experiments.significance import Paired, assumed_deviation, document_margin, seed_margin
from MaxText.experiments.trials import SEED_KEYS
from MaxText.pyconfig import Config, Request, load
from MaxText.pyconfig.files import defaults
from MaxText.pyconfig.sections.telemetry import TelemetryKeys
from MaxText.store.run_store import RunStore
from MaxText.training import sharing

_NAMING_DATA = ("eval_sets", "grain_eval_files")
_OF_SCORING = (*_NAMING_DATA, "max_eval_tokens", "eval_steps", "eval_data_columns", "tokenize_eval_data")
_BESIDE_THE_LOSS = ("eval_tasks", "eval_tasks_limit", "eval_tasks_num_fewshot", "eval_prompts", "eval_sets")
_INCIDENTAL = {"run_name", "base_output_directory", "token_cache_dir", "local_checkpoint_directory", "log_config"}
_INCIDENTAL |= {"jax_cache_dir", *TelemetryKeys.model_fields}


class _Run(NamedTuple):
    name: str
    folder: RunStore
    keys: dict[str, Any]
    outcome: Outcome
    checkpoint: dict[str, Any]  # The newest one's metadata. Empty if there is none.


def compare(request: Request) -> dict[str, Any]:
    """Prints the comparison, and returns what `compare_output_file` holds."""
    config = load(request)
    keys = config.experiments
    output.check_keys(config, "compare", ("compare_runs", "compare_output_file"))
    if len(keys.compare_runs) != 2:
        raise Refusal("compare needs two names, each of a run or of a folder of seeds: 'compare_runs=[A,B]'.")
    output.check_output_file("compare_output_file", keys.compare_output_file, "difference")
    first, second = (_side(name, config) for name in keys.compare_runs)
    runs = [*first, *second]
    scoring = {key: value for key, value in config.flat().items() if key in _OF_SCORING and key in config.given}
    by_bytes = len({run.outcome.tokenizing for run in runs}) > 1
    if not scoring:
        _check_logged_data(runs, by_bytes)
    sets = _paired(runs, len(first), scoring, by_bytes, request, config)

    # The logged losses are the ones that the user knows. They serve where all runs have counted the same targets.
    if not scoring and not by_bytes and all(run.outcome.targets == runs[0].outcome.targets for run in runs):
        by_set = {
            name: tuple(np.array([run.outcome.losses[name] for run in side]) for side in (first, second))
            for name in runs[0].outcome.losses
        }
    else:
        by_set = {name: paired.losses() for name, paired in sets.items()}
    losses = [np.mean(side, axis=0) for side in zip(*by_set.values(), strict=True)]
    difference = float(losses[1].mean() - losses[0].mean())
    assumed = assumed_deviation(statistics.fmean(run.outcome.late_gain for run in runs))
    margins = {
        "seeds": float(seed_margin(losses[0], losses[1], assumed)),
        "documents": document_margin(list(sets.values())),
    }
    margin = math.hypot(*margins.values())
    verdict = "unclear"
    if abs(difference) > margin:
        verdict = "A" if difference > 0 else "B"
    result = {
        "difference": difference,
        "interval": [difference - margin, difference + margin],
        "verdict": verdict,
        "unit": "bits per byte" if by_bytes else "nats per token",
        "losses": {"A": losses[0].tolist(), "B": losses[1].tolist()},
        "sets": {name: {"A": float(own[0].mean()), "B": float(own[1].mean())} for name, own in by_set.items()},
        "margins": margins,
        "keys": {
            key: {"A": first[0].keys.get(key), "B": second[0].keys.get(key)} for key in _differing(first[0], second[0])
        },
    }
    _show(result, keys.compare_runs, assumed)
    output.write_output_file(keys.compare_output_file, result)
    return result


def _side(name: str, config: Config) -> list[_Run]:
    folders = find_runs(name, config.run.base_output_directory)
    if not folders:
        raise Refusal(f"compare_runs has {name}, but there is no such run. Check it, and base_output_directory.")
    runs = [_read(folder, f"{name}/{folder.path.name}" if len(folders) > 1 else name) for folder in folders]
    for run in runs[1:]:
        if others := [key for key in _differing(runs[0], run) if key not in SEED_KEYS]:
            raise Refusal(
                f"The runs of {name} should differ in their seeds alone, but they differ in {', '.join(others[:5])}.\n"
                f"Name one variant, such as {run.folder.path.parent}, or one run."
            )
    seeds = [tuple(run.keys[key] for key in SEED_KEYS) for run in runs]
    if len(set(seeds)) < len(seeds):
        raise Refusal(f"Two runs of {name} have the same seeds, and would hide the noise. Move one of them away.")
    return runs


def _read(folder: RunStore, name: str) -> _Run:
    run = read_run(folder, name)
    outcome = Outcome.of(run)
    keys = defaults() | run.keys
    if keys["eval_holdout_fraction"] and keys["eval_holdout_seed"] == -1:
        keys["eval_holdout_seed"] = keys["data_shuffle_seed"]
    checkpoint = folder.newest_metadata()
    steps = run.series("learning/loss")
    if runner.status_in(folder) == runner.DIVERGED or (steps and outcome.has_blown_up):
        raise Refusal(f"{name} has diverged, so it has no loss to compare. Name another run.")
    ends = [event["outcome"] for event in run.attempts[-1] if event["event"] == "end"] if run.attempts else None
    has_all_steps = steps and checkpoint and steps[-1][0] + 1 >= checkpoint.get("steps", 0)
    if ends is not None and ends != ["finished"] and not has_all_steps:
        raise Refusal(f"{name} has not finished. Resume it with the command that began it.")
    return _Run(name, folder, keys, outcome, checkpoint)


def _differing(first: _Run, second: _Run) -> list[str]:
    return [
        key
        for key in first.keys | second.keys
        if first.keys.get(key) != second.keys.get(key) and key not in _INCIDENTAL
    ]


def _check_logged_data(runs: Sequence[_Run], by_bytes: bool) -> None:
    """Checkpoints know the content that was evaluated, so this also finds a file that has changed between two runs."""
    first = runs[0]
    for run in runs:
        if not run.outcome.losses:
            raise Refusal(f"{run.name} was not evaluated. Add eval_sets or grain_eval_files to this command.")
        digests = {each.checkpoint.get("evaluated") for each in (first, run)}
        is_same_question = not by_bytes and all(first.keys[key] == run.keys[key] for key in _BESIDE_THE_LOSS)
        if is_same_question and len(digests) > 1 and None not in digests:
            raise other_data(first.name, run.name, "the content of their evaluation files, or their limits, differ")


def _paired(
    runs: Sequence[_Run], split: int, scoring: dict[str, Any], by_bytes: bool, request: Request, config: Config
) -> dict[str, Paired]:
    """Scores each run's last checkpoint by document. Returns nothing if some run cannot be scored again."""
    for run in runs:
        has_no_documents = run.keys["dataset_type"] == "synthetic" or run.keys["use_dpo"]
        if not run.checkpoint or (has_no_documents and not scoring.keys() & _NAMING_DATA):
            reason = f"{run.name} has no {'documents' if run.checkpoint else 'checkpoint'} to score"
            if scoring or by_bytes:
                raise Refusal(f"The runs' logged losses cannot be compared, and {reason}. Train them anew, alike.")
            _check_keys_name_same_data(runs)
            console.say(f"note: {reason}, so the interval leaves out the choice of documents.")
            return {}
    of_machine = {key: value for key, value in config.flat("runtime").items() if key in config.given}
    scored = []
    with sharing.programs():
        for run in runs:
            keys = scoring | of_machine | {"load_parameters_path": str(run.folder.path)}
            own = Request(extensions=request.extensions, once=request.once).imposing(keys)
            with console.showing_only(lambda line: False):
                scored.append((run.name, by_document.score(config_for_evaluation(own))))
    return pair(scored, split, by_bytes)


def _check_keys_name_same_data(runs: Sequence[_Run]) -> None:
    first = runs[0]
    names = [*_OF_SCORING, "hf_eval_files", "hf_eval_split", "eval_holdout_fraction", "eval_holdout_seed", "use_dpo"]
    if first.keys["eval_holdout_fraction"]:
        names.append("grain_train_files")
    if first.keys["dataset_type"] == "synthetic":
        names.append("data_shuffle_seed")
    for run in runs:
        differing = [key for key in names if run.keys[key] != first.keys[key]]
        if differing or run.outcome.targets != first.outcome.targets:
            raise other_data(first.name, run.name, f"they differ in {', '.join(differing) or 'the number of targets'}")


def _show(result: dict[str, Any], names: Sequence[str], assumed: float) -> None:
    losses = result["losses"]
    rows = [[key, output.brief(own["A"]), output.brief(own["B"])] for key, own in result["keys"].items()]
    rows.append(["seeds", *(str(len(own)) for own in losses.values())])
    if len(result["sets"]) > 1:
        rows += [[f"set {name}", f"{own['A']:.4f}", f"{own['B']:.4f}"] for name, own in result["sets"].items()]
    rows.append([result["unit"], *(f"{np.mean(own):.4f}" for own in losses.values())])
    console.say(f"A: {names[0]}\nB: {names[1]}\n")
    output.say_table(["", "A", "B"], rows)
    low, high = result["interval"]
    margins = result["margins"]
    console.say(f"\nB minus A: {result['difference']:+.4f}, with the 95% interval {low:+.4f} to {high:+.4f}")
    console.say(f"The seeds leave {margins['seeds']:.4f} open each way, and the documents {margins['documents']:.4f}.")
    if len(losses["A"]) == len(losses["B"]) == 1:
        console.say(
            f"With one run a side, the seeds' noise is not measured, but taken as {assumed:.1%} of the "
            "loss. sweep_seeds=3 measures it."
        )
    if result["verdict"] == "unclear":
        console.say("Verdict: unclear. The difference may be noise.")
    else:
        console.say(f"Verdict: {result['verdict']} is better.")
