"""Keeps keys from giving another model than the user means, where nothing but the loss would show it."""

from collections.abc import Mapping
from typing import Any

from MaxText.errors import Refusal
from MaxText.interop import comparison
from MaxText.model.architecture import build_spec, steers_routing_bias
from MaxText.pyconfig import Config
from MaxText.pyconfig.files import defaults
from MaxText.store.source import ModelSource

ARCHITECTURE = ("model", "positions", "experts")
KEYS_ACROSS_ROPE_TYPES = ("rope_theta", "rope_max_timescale", "rope_interleave")


def keeping_rotation(source: ModelSource, of_weights: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Returns the keys with which weights keep their rotary base and pairs of channels under another `rope_type`.

    YaRN takes its base from another key than the other types do, and the types differ in the channels that they pair.
    """
    before = defaults() | dict(of_weights)
    now = config.positions.rope_type
    if "decoder_block" not in of_weights or "rope_type" not in config.given or now == before["rope_type"]:
        return {}
    was_yarn = before["rope_type"] == "yarn"
    base = before["rope_theta"] if was_yarn else before["rope_max_timescale"]
    was_interleaved = before["rope_interleave"] if was_yarn else before["rope_type"] == "llama3.1"
    keys = {key: defaults()[key] for key in KEYS_ACROSS_ROPE_TYPES}
    if now == "yarn":
        return keys | {"rope_theta": base, "rope_interleave": was_interleaved}
    if not source.hf and was_interleaved != (now == "llama3.1"):  # An import puts the channels in the order needed.
        raise Refusal(
            f"rope_type={now} pairs other channels than {source.path} was trained with.\n"
            "Use rope_type=yarn, which keeps them, or export the model and load that folder."
        )
    return keys | {"rope_max_timescale": base}


def check_preset_fits(source: ModelSource, implied: Mapping[str, Any], config: Config) -> None:
    """Refuses a preset, or a packaged config, that would overrule the config.json of a Hugging Face model."""
    overruling = (config.given - config.chosen) & config.flat(*ARCHITECTURE).keys() - {"vocab_size"}
    if not source.hf or not overruling:
        return
    own = config.replace(**{key: implied.get(key, defaults()[key]) for key in overruling})
    if differences := comparison.differences(build_spec(config, warns=False), build_spec(own, warns=False)):
        raise Refusal(
            f"Unlike {source.path}, the preset or config has {', '.join(differences)}.\n"
            "Leave that out, since the shape comes with the weights. To change the model, set those keys yourself."
        )


def check_new_run(config: Config) -> None:
    """Refuses keys that would leave a new run with another model than they ask for. A stored run goes on."""
    positions = config.positions
    asked = config.chosen & config.changed().keys()
    if not config.phases.phases and positions.rope_theta != positions.rope_max_timescale:
        is_yarn = positions.rope_type == "yarn"
        read, idle = ("rope_theta", "rope_max_timescale") if is_yarn else ("rope_max_timescale", "rope_theta")
        if idle in asked and read not in config.chosen:
            raise Refusal(
                f"{idle} has no effect: rope_type={positions.rope_type} takes its base from {read}. Set that."
            )
    is_scaled = positions.rope_type in ("yarn", "longrope") or config.phases.phases
    if "rope_factor" in asked and not is_scaled and "rope_type" not in config.given:
        raise Refusal("rope_factor has no effect without rope_type=yarn. Add that, or leave it out.")
    experts = config.experts
    is_steered = steers_routing_bias(config) and experts.routed_bias_update_rate and experts.num_experts > 1
    if is_steered and config.precision.weight_dtype == "bfloat16":
        raise Refusal(
            "weight_dtype=bfloat16 would round the steps of the routing bias away as it grows.\n"
            "Keep weight_dtype=float32, or hold the bias still with routed_bias_update_rate=0."
        )
