"""The mean of several models' weights, as a run of its own."""

import itertools
from collections.abc import Sequence

import jax

from MaxText import console, pyconfig, pytrees, tokenizer
from MaxText.errors import Refusal
from MaxText.export import model as export
from MaxText.interop import comparison, hf_config
from MaxText.model.build import build_model
from MaxText.model.transformer import Transformer
from MaxText.parallel import runtime
from MaxText.pyconfig import Config, Request, Trait, keys_with
from MaxText.store.architecture import ARCHITECTURE
from MaxText.store.implied_keys import config_for_trained
from MaxText.store.run_store import RunStore
from MaxText.store.source import ModelSource
from MaxText.store.tokenizers import tokenizer_if_any
from MaxText.store.weights import WeightReader

# These change neither what the weights compute nor, once they are read, how they lie.
_OF_TRAINING = {
    "load_balance_loss_weight",
    "routed_bias_update_rate",
    "indexer_loss_scaling_factor",
    "indexer_sparse_training",
    "param_scan_axis",
}


def average(request: Request) -> None:
    """Writes the mean of `average_checkpoints` as the run `run_name`.

    The last checkpoint among them gives the keys, since Hugging Face models can be read under any conventions.
    """
    configs = [_config_at(path, request) for path in _paths(pyconfig.load(request))]
    config = next((own for own in reversed(configs) if not ModelSource.of(own).hf), configs[-1])
    model = build_model(config, runtime.start(config.runtime))
    export.check_is_free(RunStore.named(config.run))
    terms = [WeightReader(own, model) for own in configs]
    _check_alike(terms, terms[configs.index(config)], model)

    # Besides the result, the devices hold only one weight's sum and one of its terms.
    add = jax.jit(lambda total, term: total + term, donate_argnums=0)
    finish = jax.jit(lambda total: (total / len(terms)).astype(config.precision.weight_dtype), donate_argnums=0)
    means = {}
    for name in terms[0].weights:
        total = terms[0].read(name)
        for term in terms[1:]:
            total = add(total, term.read(name))
        means[name] = finish(total)
    for term in terms:
        console.say(f"averaged: {term.name}")
    export.write_weights(config, model, pytrees.nested(means))


def _paths(config: Config) -> Sequence[str]:
    paths = config.export.average_checkpoints
    if len(paths) < 2:
        raise Refusal("average needs two checkpoints or more. Set 'average_checkpoints=[RUN/checkpoints/N,...]'.")
    if config.checkpoint.load_parameters_path:
        console.say("note: load_parameters_path has no effect here, since average_checkpoints names the weights.")
    return paths


def _config_at(path: str, request: Request) -> Config:
    named = {"load_parameters_path": path, "load_full_state_path": "", "hf_lora_adapter_path": ""}
    return config_for_trained(request.overriding(named))


def _check_alike(terms: Sequence[WeightReader], last: WeightReader, model: Transformer) -> None:
    """Weights of the same shapes may still mean other things, under another RoPE or with another tokenizer."""
    for first, second in itertools.combinations(terms, 2):
        if first.name == second.name:
            raise Refusal(f"average_checkpoints names {first.name} twice. A run stands for its newest checkpoint.")
    last_tokenizer = tokenizer_if_any(last.config)
    for term in terms:
        differences = _differences(term, last, model)
        if not tokenizer.have_same_ids(tokenizer_if_any(term.config), last_tokenizer):
            differences.append("tokenizer")
        if differences:
            raise Refusal(
                f"{term.name} and {last.name} differ in their {differences[0]}. Their mean would be no model."
            )
        if set(term.weights) != set(last.weights):
            raise Refusal(f"Only one of {term.name} and {last.name} has an MTP module. Add mtp_num_layers=0.")


def _differences(term: WeightReader, last: WeightReader, model: Transformer) -> list[str]:
    if term.source.hf:
        return comparison.differences(model.spec, hf_config.read(term.source.hf.config).spec)
    deciding = last.config.flat(*ARCHITECTURE).keys() & keys_with(Trait.GUARDED) - _OF_TRAINING
    own = term.source.keys
    theirs = last.source.keys
    shared = sorted(deciding & own.keys() & theirs.keys())
    return [f"{key}: {own[key]} and {theirs[key]}" for key in shared if own[key] != theirs[key]]
