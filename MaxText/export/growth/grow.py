"""Writes the grown model as a run of its own."""

from typing import Any

from MaxText import console, pyconfig, pytrees
from MaxText.errors import Refusal
from MaxText.export import model as export
from MaxText.export.growth.matching import Inexact
from MaxText.export.growth.weights import Growth
from MaxText.model.build import build_model
from MaxText.parallel import runtime
from MaxText.pyconfig import Config, Request
from MaxText.store import data_position
from MaxText.store.architecture import ARCHITECTURE
from MaxText.store.implied_keys import config_for_trained, with_shape_of
from MaxText.store.run_store import RunStore
from MaxText.store.weights import WeightReader


def grow(request: Request) -> RunStore:
    """Writes the weights of `load_parameters_path`, in the larger shape that the keys give, as the run `run_name`."""
    named = pyconfig.load(request)
    if not (named.checkpoint.weights_path or named.lora.hf_lora_adapter_path):
        raise Refusal("grow needs the smaller model. Add load_parameters_path=RUN, or a Hugging Face model.")
    given = config_for_trained(request)
    folder = RunStore.named(given.run)
    path = given.checkpoint.load_parameters_path
    before = with_shape_of(given, path)
    if before is None:
        raise Refusal(f"The shape of {path} is unknown. Name a run, a run's checkpoint or a Hugging Face model.")
    config = _with_exact_choices(given, before)
    changes = _changes(before, given)
    if not changes:
        raise Refusal(f"The keys give the shape that {path} has. Add larger ones, such as base_num_decoder_layers.")
    devices = runtime.start(config.runtime)
    export.check_is_free(folder)
    small = build_model(before, devices)
    large = build_model(config, devices)
    try:
        if changed := [key for key in config.plugin_keys if key in changes]:
            raise Inexact(f"what {changed[0]} does is known only to its plug-in")
        growth = Growth(small, large)
    except Inexact as fault:
        described = ", ".join(f"{key} from {old} to {new}" for key, (old, new) in changes.items())
        raise Refusal(
            f"grow cannot keep the model's function, since {fault}.\nThe keys change {described}. Change fewer."
        ) from None

    reader = WeightReader(before, small)
    weights = growth.weights(reader.read, config.run.init_weights_seed)
    if large.spec.mtp_depths:
        console.say("note: the multi-token prediction module starts anew; the logits do not depend on it.")
    console.say(f"grown: {reader.name}, from {small.parameter_count:,} to {large.parameter_count:,} parameters")
    export.write_weights(config, large, pytrees.nested(weights), data_position.to_pass_on(reader.source))
    return folder


def _with_exact_choices(config: Config, before: Config) -> Config:
    """Settles the keys that the user has left open so that the function can stay."""
    keys: dict[str, Any] = {}
    if before.experts.num_experts == 1 < config.experts.num_experts and "norm_topk_prob" not in config.given:
        keys["norm_topk_prob"] = True
    if config.precision.weight_dtype != "float32":
        if "weight_dtype" in config.given:
            raise Refusal(f"weight_dtype={config.precision.weight_dtype} would round the grown weights. Leave it out.")
        keys["weight_dtype"] = "float32"
    return config.replace(**keys)


def _changes(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    old, new = before.flat(), after.flat()
    return {
        key: (old[key], new[key]) for key in (*after.flat(*ARCHITECTURE), *after.plugin_keys) if old[key] != new[key]
    }
