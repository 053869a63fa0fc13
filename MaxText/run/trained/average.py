"""The mean of several checkpoints' weights, as a run of its own."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from MaxText import console, pyconfig, tokenizer
from MaxText.checkpoint import trees
from MaxText.convert.orbax_weights import StoredWeights
from MaxText.errors import Refusal
from MaxText.parallel import runtime
from MaxText.pyconfig import Config, Request, Trait, keys_with
from MaxText.run.config import ARCHITECTURE, config_for_trained
from MaxText.run.execution import build_model
from MaxText.run.folder import RunFolder
from MaxText.run.trained import export
from MaxText.run.weights import check_keys_were_its_own


def average(request: Request) -> None:
    """Writes the mean of `average_checkpoints` as the run `run_name`. The last of them gives the keys."""
    paths = _paths(pyconfig.load(request))
    overrides = {**request.overrides, "load_parameters_path": paths[-1], "load_full_state_path": ""}
    config = config_for_trained(dataclasses.replace(request, overrides=overrides))
    target = RunFolder.named(config.run)
    model = build_model(config, runtime.start(config.runtime))
    export.check_is_free(target)
    sources = [StoredWeights(path, model, config.checkpoint.use_ema) for path in paths]
    check_keys_were_its_own(paths[-1])
    _check_alike(config, sources)

    # Besides the result, the devices hold only one weight's sum and one of its terms.
    add = jax.jit(lambda total, term: total + term, donate_argnums=0)
    finish = jax.jit(lambda total: (total / len(sources)).astype(config.precision.weight_dtype), donate_argnums=0)
    means = {}
    for name in sources[-1].weights:
        total = sources[0].read([name], "float32")[name]
        for source in sources[1:]:
            total = add(total, source.read([name], "float32")[name])
        means[name] = finish(total)
    for source in sources:
        console.say(f"averaged: {source.items.parent}")
    export.write_weights(config, model, trees.nested(means))


def _paths(config: Config) -> Sequence[str]:
    paths = config.export.average_checkpoints
    if len(paths) < 2:
        raise Refusal("average needs two checkpoints or more. Set 'average_checkpoints=[RUN/checkpoints/N,...]'.")
    if config.checkpoint.load_parameters_path:
        console.say("note: load_parameters_path has no effect here, since average_checkpoints names the weights.")
    return paths


def _check_alike(config: Config, sources: Sequence[StoredWeights]) -> None:
    """Weights of the same shapes may still mean other things, under another RoPE or with another tokenizer."""
    folders = [str(source.items.parent) for source in sources]
    if twice := [folder for folder in folders if folders.count(folder) > 1]:
        raise Refusal(f"average_checkpoints names {twice[0]} twice. A run's folder stands for its newest checkpoint.")
    meanings = [_meaning(config, folder) for folder in folders]
    last = meanings[-1]
    for folder, source, own in zip(folders, sources, meanings, strict=True):
        if differing := sorted(key for key in own.keys() & last.keys() if own[key] != last[key]):
            key = differing[0]
            values = "" if key == "tokenizer" else f": {own[key]} and {last[key]}"
            raise Refusal(f"{folder} and {folders[-1]} differ in their {key}{values}. Their mean would be no model.")
        if source.weights.keys() != sources[-1].weights.keys():
            raise Refusal(f"Only one of {folder} and {folders[-1]} has an MTP module. Add mtp_num_layers=0.")


def _meaning(config: Config, folder: str) -> dict[str, Any]:
    """Returns what decides the meaning of a checkpoint's weights, as far as its run tells."""
    run = RunFolder.holding(folder)
    if run is None:
        return {}
    deciding = config.flat(*ARCHITECTURE).keys() & keys_with(Trait.GUARDED)
    found = {key: value for key, value in run.keys_at(folder).items() if key in deciding}
    if kept := tokenizer.load_saved(run.tokenizer):
        found["tokenizer"] = tokenizer.digest(kept)
    return found
