"""Finds the base of a PEFT adapter, and brings the adapter into the base's weights."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from MaxText import console, pytrees, storage
from MaxText.errors import Refusal
from MaxText.interop import adapter_base, hf_files, peft_adapters
from MaxText.interop.adapter_base import AdapterBase
from MaxText.interop.hf_config import HfConfig
from MaxText.model.lora import DOWN, UP, Adapters, is_adapter
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.store.source import ModelSource

_NAMING_KEYS = ("load_parameters_path", "hf_lora_adapter_path", "use_ema")


def keys_naming_base(config: Config, first_start: Mapping[str, Any]) -> dict[str, Any]:
    """Where the keys name an adapter as the weights, returns those that name both the adapter and its base.

    `first_start` has the keys of a run that has begun. That stays with the weights that it found then.
    """
    weights = config.checkpoint.load_parameters_path
    adapter = config.lora.hf_lora_adapter_path
    path = weights or adapter
    if not path or (weights and adapter):
        return {}
    if first_start and first_start.get("hf_lora_adapter_path") == path:
        return {key: first_start[key] for key in _NAMING_KEYS}
    if first_start and first_start["load_parameters_path"] == path:
        return {}
    source = ModelSource.at(path, config).hf
    if source is None or (weights and source.adapter_config() is None):
        return {}
    if config.checkpoint.use_ema:
        raise Refusal(f"use_ema=true, but {path} is an adapter, which holds no average. Leave it out.")
    # As in `transformers`, an adapter that lies beside full weights applies to those.
    named: dict[str, Any] = {"load_parameters_path": _base_of(source) if source.is_adapter_alone else path}
    if (record := AdapterBase.of(source)) and record.use_ema and source.is_adapter_alone:
        named["use_ema"] = True
    console.say(f"note: {path} has an adapter of {named['load_parameters_path']}.")
    return named | {"hf_lora_adapter_path": path}


def named_in(config: Config) -> hf_files.Source | None:
    """Returns the adapter that `hf_lora_adapter_path` names, if it is there."""
    return ModelSource.at(config.lora.hf_lora_adapter_path, config).hf


def implied_layout(config: Config) -> dict[str, Any]:
    """Keeps each layer in one block of memory. Otherwise unrolled layers would copy all frozen weights in each step."""
    return {"param_scan_axis": 0} if config.lora.enable_lora and not config.checkpoint.load_full_state_path else {}


def implied_by_adapter(config: Config) -> dict[str, Any]:
    """Returns the rank, the alpha and the matrices with which an adapter goes on training as it did in PEFT."""
    if not (config.lora.enable_lora and config.lora.hf_lora_adapter_path):
        return {}
    source = _source(config)
    fields = peft_adapters.settings(source)
    rank = max([fields["r"], *(fields.get("rank_pattern") or {}).values()])
    scale = fields["lora_alpha"] / fields["r"] ** (0.5 if fields.get("use_rslora") else 1)
    return {"lora_rank": rank, "lora_alpha": scale * rank, "lora_module_path": peft_adapters.module_pattern(source)}


def with_peft_adapter(config: Config, model: Transformer, params: Tree, theirs: HfConfig) -> Tree:
    """Returns the weights with `hf_lora_adapter_path`: in the model's own adapters, or else merged."""
    source = _source(config)
    factors = peft_adapters.read(source, model.spec, theirs)
    record = AdapterBase.of(source)
    if record and not adapter_base.has_samples(params, model, theirs, record.samples):
        raise Refusal(
            f"The adapter {source.location} was trained on other weights than {config.checkpoint.load_parameters_path} "
            f"has now.\nName those in load_parameters_path. To apply it to any weights, remove its {adapter_base.FILE}."
        )
    rank = max(len(pair.down) for pair in factors.values())
    adapters = model.adapters or Adapters(rank, alpha=rank)
    adapted = model.with_adapters(adapters)
    weights = pytrees.flat(adapted.weights)
    wanted = pytrees.flat(adapted.abstract_params())
    new = pytrees.flat(adapted.init(config.run.init_weights_seed, only=list(filter(is_adapter, weights))))
    ours = on_host(new)
    filled = peft_adapters.fill(ours, factors, adapted, theirs, adds_modules="lora_module_path" in config.given)

    def placed(name: str) -> jax.Array:
        return jax.make_array_from_callback(ours[name].shape, wanted[name].sharding, ours[name].__getitem__)

    leaves = pytrees.flat(params)
    console.say(f"adapter: {'loaded' if model.adapters else 'merged'} from {source.location}")
    if model.adapters:
        return pytrees.nested(leaves | {name: placed(name) for name in ours})
    for name in sorted(filled):
        merge = jax.jit(functools.partial(adapters.merged, weights[name]), out_shardings=wanted[name].sharding)
        leaves[name] = merge(leaves[name], placed(name + DOWN), placed(name + UP)).astype(wanted[name].dtype)
    return pytrees.nested(leaves)


def on_host(leaves: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    """Returns whole copies that can be written. Adapters are small enough for that."""
    return {name: np.array(leaf, np.float32) for name, leaf in multihost_utils.process_allgather(leaves, True).items()}


def _base_of(adapter: hf_files.Source) -> str:
    """Returns the path of the weights that an adapter's config names."""
    fields = peft_adapters.settings(adapter)
    base = fields.get("base_model_name_or_path")
    advice = f"Set load_parameters_path=BASE hf_lora_adapter_path={adapter.location}."
    if not base:
        raise Refusal(f"{adapter.location} does not name its base. {advice}")
    if not base.startswith("hf://") and storage.locate(base).exists():
        return base
    name = base.removeprefix("hf://")
    if not hf_files.is_hub_name(name):
        raise Refusal(f"{adapter.location} is an adapter of {base}, which is gone. Is there a copy? {advice}")
    return f"hf://{name}@{fields['revision']}" if fields.get("revision") else f"hf://{name}"


def _source(config: Config) -> hf_files.Source:
    source = named_in(config)
    if source is None:
        path = config.lora.hf_lora_adapter_path
        raise Refusal(f"hf_lora_adapter_path={path} has no {hf_files.ADAPTER_CONFIG}. Name PEFT's folder.")
    return source
