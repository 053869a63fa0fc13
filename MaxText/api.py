"""The public Python interface. docs/guides/extending.md explains the ways to extend a run.

Keys are those of configs/base.yml. Bad input raises `Refusal`, and a fault during a run raises `RunFailure`.
These functions are guests: they leave the process's settings, handlers and environment as they found them.
"""

import dataclasses
import os
from collections.abc import Iterable
from typing import Any

import optax

from MaxText import console, plugins
from MaxText.data.batch import Batch
from MaxText.errors import Refusal, RunFailure
from MaxText.evaluation import of_weights as evaluation
from MaxText.experiments import compare as comparing
from MaxText.experiments import forecast as forecasting
from MaxText.experiments import sweep as sweeping
from MaxText.export.growth import grow as growing
from MaxText.inference.model import Model
from MaxText.model.mixers.plugged_in import Mixer, Weight
from MaxText.parallel import runtime
from MaxText.plugins import Plugin
from MaxText.pyconfig import Request
from MaxText.pyconfig.extensions import Extensions, Keys
from MaxText.run import audit
from MaxText.run import replay as replaying
from MaxText.run.config import config_for_training
from MaxText.run.train import train_run
from MaxText.store.implied_keys import config_for_trained
from MaxText.store.run_store import RunStore
from MaxText.telemetry.results import Results, lines
from MaxText.training import extensions
from MaxText.training.callbacks import Event, UserCallback
from MaxText.training.schedule import SCHEDULE_KEYS
from MaxText.training.user_objective import LossFunction, Objective, Output

__all__ = [
    "Batch",
    "Event",
    "Keys",
    "Mixer",
    "Model",
    "Objective",
    "Output",
    "Plugin",
    "Refusal",
    "RunFailure",
    "TrainResult",
    "Weight",
    "compare",
    "audit_data",
    "evaluate",
    "forecast",
    "grow",
    "load",
    "replay",
    "sweep",
    "train",
]


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """Where a run is kept, and how far it has come."""

    folder: str  # <base_output_directory>/<run_name>
    steps: int  # Completed in the whole run.
    loss: float | None  # Of the run's last step.
    eval_loss: float | None  # Of its last evaluation, if there was one.


def train(
    config: str | os.PathLike[str] = "base.yml",
    *,
    callbacks: Iterable[UserCallback] = (),
    optimizer: optax.GradientTransformation | None = None,
    dataset: Any = None,
    objective: LossFunction | Objective | None = None,
    **keys: Any,
) -> TrainResult:
    """Trains, or resumes the run of that name. A resume needs the same `optimizer`, `dataset` and `objective`.

    Args:
        config: A YAML file of keys.
        callbacks: Functions that are called with an `Event` after each step.
        optimizer: An Optax transformation with its own learning rate.
        dataset: A Grain `MapDataset`, or any sequence, of texts or id sequences. It is shuffled, packed and resumed
            as a file is.
        objective: `loss(output, batch)`, which takes an `Output` and a `Batch` and returns each token's loss
            [batch, length], or that and a dict of further such arrays to log. Wrap it in `Objective` to add teachers.
        **keys: Keys, which win over the file's.

    Returns:
        The run's folder, the number of steps that it has completed, and its last losses.
    """
    if callable(callbacks):
        raise Refusal("callbacks takes a list of functions. Write callbacks=[f].")
    passed = _extensions(callbacks, optimizer=optimizer, dataset=dataset, objective=objective)
    with runtime.as_guest(), plugins.loaded(Request(os.fspath(config), keys, passed)) as request:
        resolved = config_for_training(request)
        if resolved.planning.compiled_trainstep_file and (optimizer is not None or objective is not None):
            raise Refusal(
                "compiled_trainstep_file holds a step without this optimizer or objective. "
                "Leave it out, or give them to train_compile and to this call as a plug-in."
            )
        if optimizer is not None:
            extensions.warn_of_idle_keys(resolved, SCHEDULE_KEYS, "api.train(optimizer=)")
        progress = train_run(resolved)
    return TrainResult(str(RunStore.named(resolved.run).path), progress.steps, progress.loss, progress.eval_loss)


def replay(
    config: str | os.PathLike[str] = "base.yml",
    *,
    optimizer: optax.GradientTransformation | None = None,
    dataset: Any = None,
    objective: LossFunction | Objective | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Computes a past step again, as `maxloom replay` does. Silent data corruption raises `RunFailure`.

    Args:
        config: A YAML file of keys. None is needed, since the run has its own.
        optimizer: What `train` was given, if anything.
        dataset: What `train` was given, if anything.
        objective: What `train` was given, if anything.
        **keys: `run_name` and `replay_step`, and any keys that are to win over the run's.

    Returns:
        `step`, `logged_loss`, `loss`, `gradient_norms` by layer, and `documents`, highest loss first. Each of those
        has `source`, `file`, `record`, `loss`, `tokens` and `text`.
    """
    passed = _extensions((), optimizer=optimizer, dataset=dataset, objective=objective)
    with runtime.as_guest(), plugins.loaded(Request(os.fspath(config), keys, passed)) as request:
        return replaying.replay(request)


def audit_data(config: str | os.PathLike[str] = "base.yml", *, dataset: Any = None, **keys: Any) -> dict[str, Any]:
    """Reads all the data once, as `maxloom audit_data` does.

    Args:
        config: A YAML file of keys.
        dataset: As for `train`.
        **keys: The keys of `train`, or the `run_name` of a run.

    Returns:
        `sources`, with each one's size, epochs and duplicates; `contaminated`, with the number of each evaluation
        set's documents that are in the training data; and `evaluation_sets`, with examples of those.
    """
    passed = _extensions((), dataset=dataset)
    with runtime.as_guest(), plugins.loaded(Request(os.fspath(config), keys, passed)) as request:
        return audit.audit_data(request)


def load(source: str | os.PathLike[str], **keys: Any) -> Model:
    """Opens a trained model, to compute logits, generate text or chat.

    Args:
        source: A run's folder, a checkpoint's folder, a Hugging Face folder, a PEFT adapter or a hub name.
        **keys: Keys, which win over those that the weights imply.

    Returns:
        The model, with its weights on the devices.
    """
    overrides = keys | {"load_parameters_path": os.fspath(source)}
    with runtime.as_guest(), plugins.loaded(Request(overrides=overrides)) as request:
        return Model(config_for_trained(request))


def evaluate(source: str | os.PathLike[str], **keys: Any) -> dict[str, float]:
    """Evaluates a trained model, as `maxloom eval` does. Samples from `eval_prompts` are printed.

    Args:
        source: Anything that `load` opens.
        **keys: Keys that say what to evaluate, such as `eval_sets` or `eval_tasks`. Without any, a run is evaluated as
            it was in training.

    Returns:
        The metrics by name, such as `eval/avg_loss`.
    """
    overrides = keys | {"load_parameters_path": os.fspath(source)}
    with runtime.as_guest(), plugins.loaded(Request(overrides=overrides)) as request:
        results = evaluation.evaluate(evaluation.config_for_evaluation(request))
    for line in lines(Results(samples=results.samples)):
        console.say(line)
    return results.metrics


def grow(config: str | os.PathLike[str] = "base.yml", **keys: Any) -> str:
    """Writes a larger model that computes the same function, as `maxloom grow` does.

    Args:
        config: A YAML file of keys.
        **keys: `load_parameters_path`, `run_name`, and those of the larger shape.

    Returns:
        The new run's folder, which `load` opens and `train` takes as its `load_parameters_path`.
    """
    with runtime.as_guest(), plugins.loaded(Request(os.fspath(config), keys)) as request:
        return str(growing.grow(request).path)


def sweep(config: str | os.PathLike[str] = "base.yml", **keys: Any) -> list[dict[str, Any]]:
    """Trains or resumes a sweep, as `maxloom sweep` does. Your own code joins it through `plugins`.

    Args:
        config: A YAML file of keys.
        **keys: Those of `train`, and `sweep`, `sweep_seeds` or `sweep_mixtures`.

    Returns:
        The rows of results.csv, each a dict by column. What a trial lacks is None.
    """
    with runtime.as_guest(), plugins.loaded(Request(os.fspath(config), keys)) as request:
        return sweeping.sweep(request)


def compare(config: str | os.PathLike[str] = "base.yml", **keys: Any) -> dict[str, Any]:
    """Compares two runs, or two folders of seeds, as `maxloom compare` does.

    Args:
        config: A YAML file of keys. None is needed, since the runs have their own.
        **keys: `compare_runs=[A, B]`, and `eval_sets` or `grain_eval_files` to score both on other data.

    Returns:
        `difference`, which is B's loss minus A's, its `interval`, and the `verdict`: A, B or unclear. Also the
        `unit`, each seed's `losses`, the means of the `sets`, the interval's two `margins`, and the `keys` that differ.
    """
    if isinstance(runs := keys.get("compare_runs"), list | tuple):
        keys["compare_runs"] = [os.fspath(run) if isinstance(run, os.PathLike) else run for run in runs]
    with runtime.as_guest(), plugins.loaded(Request(os.fspath(config), keys)) as request:
        return comparing.compare(request)


def forecast(config: str | os.PathLike[str] = "base.yml", **keys: Any) -> dict[str, Any]:
    """Trains or reads a ladder of small runs and forecasts a large one, as `maxloom forecast` does.

    Args:
        config: A YAML file of keys.
        **keys: `ladder_flops` with the keys of `train`, or `forecast_results_file`; and the `target_*` keys.

    Returns:
        The target's `parameters`, `tokens`, `loss`, `interval`, `flops` and `command`, the `law` as text, and the
        `held_out` runs with their predictions. With `compile_topology`, also the `days`.
    """
    with runtime.as_guest(), plugins.loaded(Request(os.fspath(config), keys)) as request:
        return forecasting.forecast(request)


def _extensions(callbacks: Iterable[UserCallback], **parts: Any) -> Extensions:
    """Checkpoints say where each part came from, so a replay's parts have the same origin as those of `train`."""
    passed = Extensions(callbacks=[_returning(callback) for callback in callbacks])
    for part, value in parts.items():
        if value is not None:
            passed.replace(part, f"api.train({part}=)", _returning(value))
    return passed


def _returning(value: Any) -> Any:
    """Returns a maker, as a plug-in would register it, for something that is already made."""
    return lambda *_: value
