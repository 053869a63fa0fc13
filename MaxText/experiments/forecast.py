"""From a ladder of small runs to the size, the tokens, the loss and the command of a large one."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.experiments import law, output, pages, runner, shapes, trials
from MaxText.experiments.duration import training_time
from MaxText.experiments.ladder import Ladder, sizes_for
from MaxText.experiments.law import Fit, Rung
from MaxText.experiments.recipe import Recipe
from MaxText.experiments.results_file import read_rungs
from MaxText.experiments.shapes import Shape
from MaxText.experiments.sources import tokens_by_source
from MaxText.parallel.topology import Topology
from MaxText.pyconfig import Config, Request, Trait, keys_with, load
from MaxText.run.config import config_for_planning, config_for_training
from MaxText.store.run_store import RunStore

_USED = ("forecast_results_file", "forecast_output_file", "target_flops", "target_parameters", "target_tokens")
_USED_FOR_A_LADDER = ("ladder_flops", "sweep_seeds", "mixture_max_epochs")
_FLOPS_PER_PARAMETER = 6  # For each token. A table of runs tells no more of their architecture.
_SIZES_TRIED = 400
_NEAR_ENOUGH = 1.5  # The factor by which the architecture's nearest size may miss the target's.


class Target(NamedTuple):
    """The run that is forecast."""

    parameters: int
    tokens: int
    flops: float


def forecast(request: Request) -> dict[str, Any]:
    """Trains or reads a ladder, prints the forecast, and returns what `forecast_output_file` holds."""
    written = load(request)
    keys = written.experiments
    _check_keys(written)
    output.check_output_file("forecast_output_file", keys.forecast_output_file, "parameters")
    topology = Topology.from_keys(written.planning) if written.planning.compile_topology else None
    page = _page(written)
    rungs = read_rungs(keys.forecast_results_file, written.data) if keys.forecast_results_file else []
    devices = len(runner.start_devices(written))
    config = config_for_training(request, resumes=False) if keys.ladder_flops else config_for_planning(request)
    family = shapes.family(config)
    recipe = _recipe(config, family, devices)

    if keys.ladder_flops:
        rungs = _ladder(recipe, family).train(request, config)
    fit = Fit.of(rungs)
    target = _target(config, rungs, family, fit.law.loss)
    law.check_target(rungs, target.parameters, target.tokens)

    shape = _with_parameters(family, target.parameters)
    run_keys = recipe.keys(shape, target.tokens, len(topology.stand_ins()) if topology else devices)
    run_keys["run_name"] = f"{written.run.run_name}-target" if written.run.run_name else "target"
    if keys.ladder_flops:  # The command's own tokens, which are whole steps.
        tokens = run_keys["steps"] * run_keys["global_batch_size"] * config.batch.max_target_length
        target = Target(shape.parameters, tokens, tokens * shape.flops_per_token)
    result: dict[str, Any] = {
        "parameters": target.parameters,
        "tokens": target.tokens,
        "loss": fit.law.loss(target.parameters, target.tokens),
        "interval": list(fit.interval(target.parameters, target.tokens)),
        "flops": target.flops,
        "law": str(fit.law),
        "held_out": [check.rung._asdict() | {"predicted": check.predicted} for check in fit.checks],
    }
    findings = _findings(fit, result)
    warnings = list(_cautions(config, rungs, target, devices))
    if abs(math.log(shape.parameters / target.parameters)) > math.log(_NEAR_ENOUGH):
        warnings.append(
            "There is no command, since this architecture has no such size. Set vocab_size and the base_* keys."
        )
    else:
        result["command"] = output.train_command(request, config, run_keys)
        if topology:
            result["days"], remark = training_time(
                config_for_planning(trials.as_one_run(request).imposing(run_keys)), topology
            )
            findings.append(remark)
        size = f"width {shape.spec.embed}, {len(shape.spec.blocks)} layers and {shape.parameters:,} parameters"
        findings.append(f"To train it, with {size}:\n  {result['command']}")

    console.say("")
    for line in findings:
        console.say(line)
    for line in warnings:
        console.warn(line)
    output.write_output_file(keys.forecast_output_file, result)
    title = written.run.run_name or keys.forecast_results_file
    output.write(page, pages.of_forecast(title, fit, result, findings + warnings))
    console.say(f"Wrote {page}")
    return result


def requests_of_sizes(request: Request, devices: int) -> list[Request]:
    """Returns one run's request for each size of the ladder, so that `launch` can check them before it submits it."""
    _check_keys(load(request))
    config = config_for_planning(request)
    family = shapes.family(config)
    planned = _ladder(_recipe(config, family, devices), family).as_trials(request, config)
    return list({trial.config.model.base_emb_dim: trial.request for trial in planned}.values())


def _ladder(recipe: Recipe, family: Sequence[Shape]) -> Ladder:
    """Sizes the ladder and shows it. One that could not forecast the target is refused."""
    ladder = Ladder.sized(recipe, family)
    law.check_ladder(ladder.rungs)
    law.check_target(ladder.rungs, *_target(recipe.config, ladder.rungs, family, lambda *_: 0)[:2])
    ladder.describe()
    return ladder


def _check_keys(config: Config) -> None:
    keys = config.experiments
    if bool(keys.ladder_flops) == bool(keys.forecast_results_file):
        raise Refusal(
            "forecast needs one ladder: 'ladder_flops=[...]' to train it, or forecast_results_file to read it."
        )
    targets = [bool(own) for own in (keys.target_flops, keys.target_parameters, keys.target_tokens)]
    if sum(targets) != 2 and targets != [True, False, False]:
        raise Refusal("forecast needs target_flops, or two of target_flops, target_parameters and target_tokens.")
    if keys.sweep or keys.sweep_mixtures:
        raise Refusal("forecast makes its own trials. Leave sweep and sweep_mixtures out.")
    output.check_keys(config, "this forecast", _USED + (_USED_FOR_A_LADDER if keys.ladder_flops else ()))


def _page(config: Config) -> epath.Path:
    """Returns where the plot goes. A table's goes beside the output file unless a key names a place."""
    keys = config.experiments
    if config.telemetry.report_path:
        page = storage.locate(config.telemetry.report_path)
    elif keys.ladder_flops:
        page = trials.folder_of(config) / pages.PAGE
    elif config.run.run_name:
        page = RunStore.named(config.run).path / "forecast.html"
    elif keys.forecast_output_file:
        page = storage.locate(f"{keys.forecast_output_file.removesuffix('.json')}.html")
    else:
        page = storage.locate(config.run.base_output_directory) / "forecast.html"
    storage.check_replaceable(page, "report_path", pages.START)
    return page


def _recipe(config: Config, family: Sequence[Shape], devices: int) -> Recipe:
    """The batch and the learning rate suit the model that the keys describe, or without one the ladder's middle."""
    reference = Shape.of(config, {})
    budgets = sorted(config.experiments.ladder_flops)
    if budgets and "base_emb_dim" not in config.given | config.changed().keys():
        reference = sizes_for(budgets[len(budgets) // 2], family)[1]
    if budgets:
        console.say(
            f"The batch and the learning rate are taken to suit width {reference.spec.embed}, and carried from there."
        )
    return Recipe(config, reference, devices)


def _target(
    config: Config, rungs: Sequence[Rung], family: Sequence[Shape], loss: Callable[[float, float], float]
) -> Target:
    """Returns the run that the keys ask for. For FLOPs alone, it is the best within the ratios of the ladder."""
    keys = config.experiments
    flops = keys.target_flops
    if keys.ladder_flops:
        if keys.target_parameters:
            family = [_with_parameters(family, keys.target_parameters)]
            if abs(math.log(family[0].parameters / keys.target_parameters)) > math.log(_NEAR_ENOUGH):
                raise Refusal(
                    f"This architecture has no size near target_parameters={keys.target_parameters:g}. Change it."
                )
        sizes = [(shape.parameters, shape.flops_per_token) for shape in family]
    else:
        counts = [keys.target_parameters]
        if not keys.target_parameters and keys.target_tokens:
            counts = [flops / _FLOPS_PER_PARAMETER / keys.target_tokens]
        elif not keys.target_parameters:
            counts = list(np.sqrt(flops / _FLOPS_PER_PARAMETER / np.geomspace(*law.ratio_range(rungs), _SIZES_TRIED)))
        sizes = [(max(round(count), 1), _FLOPS_PER_PARAMETER * count) for count in counts]

    tokens = [max(round(keys.target_tokens or flops / cost), 1) for _, cost in sizes]
    candidates = [Target(size, own, own * cost) for (size, cost), own in zip(sizes, tokens, strict=True)]
    if keys.target_tokens and flops:
        return min(candidates, key=lambda target: abs(math.log(target.flops / flops)))
    fewest, most = law.ratio_range(rungs)

    def outside(target: Target) -> float:
        ratio = target.tokens / target.parameters
        return round(max(math.log(fewest / ratio), math.log(ratio / most), 0), 3)

    return min(candidates, key=lambda target: (outside(target), loss(target.parameters, target.tokens)))


def _with_parameters(family: Sequence[Shape], parameters: float) -> Shape:
    """Counting a large model's parameters takes a moment, so this bisects."""
    above = bisect.bisect_left(family, parameters, key=lambda shape: shape.parameters)
    return shapes.nearest(family[max(above - 1, 0) : above + 1], parameters, lambda shape: shape.parameters)


def _findings(fit: Fit, result: dict[str, Any]) -> list[str]:
    errors = np.abs(np.expm1([check.error for check in fit.checks]))
    low, high = result["interval"]
    return [
        f"The law, from {len(fit.rungs)} runs: {fit.law}",
        f"Fitted without the largest runs, it predicts them within {errors.mean():.1%} on average, "
        f"and {errors.max():.1%} at worst.",
        f"Target: {result['parameters']:,} parameters on {result['tokens']:,} tokens, {result['flops']:.3g} FLOPs",
        f"Forecast: loss {result['loss']:.4f}, with the 95% interval {low:.4f} to {high:.4f}",
    ]


def _cautions(config: Config, rungs: Sequence[Rung], target: Target, devices: int) -> Iterator[str]:
    keys = config.experiments
    fewest, most = law.ratio_range(rungs)
    ratio = target.tokens / target.parameters
    is_chosen_here = not keys.target_parameters and not keys.target_tokens
    if is_chosen_here and not 1.3 * fewest < ratio < most / 1.3:
        yield f"The best size lies at the ladder's edge: it has tried {fewest:.3g} to {most:.3g} tokens per parameter."
    if not keys.ladder_flops:
        if not config.changed().keys() & keys_with(Trait.NAMES_DATA):
            yield "The command has only default keys for the data and the recipe. Give forecast those of your runs."
        return
    if config.run.eval_interval <= 0:
        yield "Nothing is evaluated, so this is a forecast of the training loss. Set eval_interval for a held-out one."
    weights = {source.name: source.weight for source in config.data.data_mixture} or {"": 1.0}
    for name, tokens in tokens_by_source(config, devices).items():
        epochs = target.tokens * weights[name] / sum(weights.values()) / (tokens or math.inf)
        if epochs > keys.mixture_max_epochs:
            yield f"The target repeats {name or 'the data'} {epochs:.1f} times, so its loss may be higher. Add data."
