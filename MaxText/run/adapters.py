"""Brings PEFT's adapters into a model's weights, and a run's adapters out to PEFT."""

import dataclasses
import functools
import json
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax.experimental import multihost_utils

from MaxText import console, pyconfig
from MaxText.checkpoint import trees
from MaxText.convert import hf_config, hf_files, peft_adapters
from MaxText.convert.hf_config import HfConfig
from MaxText.convert.orbax_weights import StoredWeights
from MaxText.errors import Refusal
from MaxText.model.lora import DOWN, UP, Adapters, is_adapter
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config, Request
from MaxText.run.folder import RunFolder


def with_base_named(request: Request) -> Request:
    """Where the weights that a request names are an adapter alone, returns one that names its base as well."""
    config = pyconfig.load(request)
    weights = config.checkpoint.load_parameters_path
    path = weights or config.lora.hf_lora_adapter_path
    source = hf_files.find(path, config.data.hf_access_token) if path else None
    if source is None or (weights and not _is_adapter_alone(source)):
        return request
    if weights and config.lora.hf_lora_adapter_path:
        raise Refusal(f"load_parameters_path={path} is an adapter, as is hf_lora_adapter_path. Name a model there.")
    base = peft_adapters.settings(source).get("base_model_name_or_path")
    if not base:
        raise Refusal(f"{path} does not name its base. Set load_parameters_path=BASE hf_lora_adapter_path={path}.")
    console.say(f"note: {path} is an adapter of {base}.")
    named = {"load_parameters_path": base, "hf_lora_adapter_path": path}
    return dataclasses.replace(request, overrides={**request.overrides, **named})


def _is_adapter_alone(source: hf_files.Source) -> bool:
    try:
        return source.is_adapter_alone
    except Refusal:  # A run that has begun needs its first weights no more. Any other is refused when it reads them.
        return False


def implied_layout(config: Config) -> dict[str, Any]:
    """Keeps each layer in one block of memory. Otherwise unrolled layers would copy all frozen weights in each step."""
    return {"param_scan_axis": 0} if config.lora.enable_lora and not config.checkpoint.load_full_state_path else {}


def implied_by_adapter(config: Config) -> dict[str, Any]:
    """Returns the rank and the alpha under which an adapter goes on training as it did in PEFT."""
    if not (config.lora.enable_lora and config.lora.hf_lora_adapter_path):
        return {}
    fields = peft_adapters.settings(_source(config))
    rank = max([fields["r"], *(fields.get("rank_pattern") or {}).values()])
    scale = fields["lora_alpha"] / fields["r"] ** (0.5 if fields.get("use_rslora") else 1)
    return {"lora_rank": rank, "lora_alpha": scale * rank}


def with_peft_adapter(config: Config, model: Transformer, params: Tree, theirs: HfConfig) -> Tree:
    """Returns the weights with `hf_lora_adapter_path`: in the model's own adapters, or else merged."""
    source = _source(config)
    factors = peft_adapters.read(source, model.spec, theirs)
    rank = max(len(pair.down) for pair in factors.values())
    adapters = model.adapters or Adapters(rank, alpha=rank)
    adapted = model.with_adapters(adapters)
    weights = trees.flat(adapted.weights)
    wanted = trees.flat(adapted.abstract_params())
    new = trees.flat(adapted.init(config.run.init_weights_seed, only=list(filter(is_adapter, weights))))
    ours = _on_host(new)
    filled = peft_adapters.fill(ours, factors, adapted, theirs)

    def placed(name: str) -> jax.Array:
        return jax.make_array_from_callback(ours[name].shape, wanted[name].sharding, ours[name].__getitem__)

    leaves = trees.flat(params)
    console.say(f"adapter: {'loaded' if model.adapters else 'merged'} from {source.location}")
    if model.adapters:
        return trees.nested(leaves | {name: placed(name) for name in ours})
    for name in sorted(filled):
        merge = jax.jit(functools.partial(adapters.merged, weights[name]), out_shardings=wanted[name].sharding)
        leaves[name] = merge(leaves[name], placed(name + DOWN), placed(name + UP)).astype(wanted[name].dtype)
    return trees.nested(leaves)


def peft_files(config: Config, model: Transformer, fields: dict[str, Any]) -> dict[str, bytes]:
    """Returns the files of the adapters in a run's checkpoint. `fields` are those of the model's config.json."""
    path = config.checkpoint.load_parameters_path
    run = RunFolder.holding(path)
    adapters = StoredWeights(path, model).adapters if run else None
    if run is None or adapters is None:
        raise Refusal(f"export_adapter=true, but {path} was not trained with enable_lora=true. Leave it out.")
    if config.lora.hf_lora_adapter_path:
        raise Refusal("export_adapter writes the run's own adapters. Leave hf_lora_adapter_path out.")
    base = _base_of(run.keys_at(path))
    adapted = model.with_adapters(adapters)
    stored = StoredWeights(path, adapted, config.checkpoint.use_ema)
    ours = _on_host(stored.read(filter(is_adapter, stored.weights), "float32"))
    settings, tensors = peft_adapters.write(ours, adapted, hf_config.read(fields), base)
    return {
        hf_files.ADAPTER_WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"}),
        hf_files.ADAPTER_CONFIG: json.dumps(settings, indent=2).encode(),
    }


def _base_of(keys: dict[str, Any]) -> str:
    """Returns the model that a run's adapters apply to. The run may have taken them over from an earlier one."""
    if keys["trainable_parameters_mask"]:
        raise Refusal("The run trained weights besides its adapters. Export the whole model, without export_adapter.")
    path = keys["load_parameters_path"] or keys["load_full_state_path"]
    if not path:
        raise Refusal("The run began from random weights, so its adapters have no base. Leave export_adapter out.")
    earlier = RunFolder.holding(path)
    if earlier is None:
        return path.removeprefix("hf://")
    before = earlier.keys_at(path)
    if Adapters.from_keys(before) == Adapters.from_keys(keys):
        return _base_of(before)
    console.say(f"note: the adapter's base is the run {path}. Export that too, for PEFT to load it.")
    return path


def _source(config: Config) -> hf_files.Source:
    path = config.lora.hf_lora_adapter_path
    source = hf_files.find(path, config.data.hf_access_token)
    if source is None:
        raise Refusal(f"hf_lora_adapter_path={path} has no {hf_files.ADAPTER_CONFIG}. Name PEFT's folder.")
    return source


def _on_host(leaves: dict[str, jax.Array]) -> dict[str, np.ndarray]:
    """Returns whole copies that can be written. Adapters are small enough for that."""
    return {name: np.array(leaf, np.float32) for name, leaf in multihost_utils.process_allgather(leaves, True).items()}
