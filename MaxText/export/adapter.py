"""Writes a run's adapters for PEFT, with a base on which they give the model that was trained."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import safetensors.numpy

from MaxText import console, pytrees, storage
from MaxText.errors import Refusal
from MaxText.interop import adapter_base, comparison, hf_config, hf_files, peft_adapters
from MaxText.interop.adapter_base import AdapterBase, Samples
from MaxText.interop.hf_config import HfConfig
from MaxText.model.build import build_model
from MaxText.model.lora import Adapters, is_adapter
from MaxText.model.transformer import Transformer
from MaxText.pyconfig import Config
from MaxText.store import origin, trees
from MaxText.store.adapters import on_host
from MaxText.store.implied_keys import config_for_teacher
from MaxText.store.orbax_weights import StoredWeights
from MaxText.store.source import ModelSource, despite_pruning

_WHOLE = "Export the whole model, without export_adapter."


class _Base(NamedTuple):
    source: ModelSource
    use_ema: bool


def peft_files(config: Config, model: Transformer, fields: dict[str, Any]) -> dict[str, bytes]:
    """Returns the adapter's files by name. `fields` are those of the model's config.json."""
    source = ModelSource.of(config)
    adapters = Adapters.from_keys(source.keys) if "keys" in source.metadata else None
    if adapters is None:
        raise Refusal(f"export_adapter=true, but {source.path} was not trained with enable_lora=true. Leave it out.")
    if config.lora.hf_lora_adapter_path:
        raise Refusal("export_adapter writes the run's own adapters. Leave hf_lora_adapter_path out.")
    named = _first_weights(source.keys, config)
    adapted = model.with_adapters(adapters)
    theirs = hf_config.read(fields)

    def read() -> tuple[peft_adapters.Arrays, Samples]:
        stored = StoredWeights(source.path, adapted, config.checkpoint.use_ema)
        factors = on_host(stored.read(filter(is_adapter, stored.weights), "float32"))
        frozen = stored.read(name for name in stored.weights if not is_adapter(name))
        return factors, adapter_base.sample(pytrees.nested(frozen), model, theirs)

    factors, samples = despite_pruning(source, read)
    base = _with_samples(named, samples, config, model, theirs)
    settings, tensors = peft_adapters.write(factors, adapted, theirs, _text_model_prefix(base, config))
    record = AdapterBase(format=1, use_ema=named.use_ema, samples=samples)
    return {
        hf_files.ADAPTER_WEIGHTS: safetensors.numpy.save(tensors, {"format": "pt"}),
        hf_files.ADAPTER_CONFIG: json.dumps(settings | _naming(base), indent=2).encode(),
        adapter_base.FILE: record.model_dump_json().encode(),
    }


def _text_model_prefix(base: ModelSource, config: Config) -> str:
    """Returns what stands for `model.` in the names of the modules, in the class that the run began from."""
    towers = origin.of_weights(config, None).towers
    whole = base.hf.whole_config if base.hf else towers and towers.config
    wrapper = hf_config.multimodal(whole) if whole and config.export.export_towers else None
    return wrapper.prefix if wrapper else "model."


def _first_weights(keys: dict[str, Any], config: Config) -> _Base:
    """Returns the weights that a run's adapters were put on. The run may have taken them over from an earlier one."""
    if keys["trainable_parameters_mask"]:
        raise Refusal(f"The run trained weights besides its adapters. {_WHOLE}")
    path = keys["load_parameters_path"] or keys["load_full_state_path"]
    if not path:
        raise Refusal(f"The run began from random weights, so its adapters have no base. {_WHOLE}")
    earlier = ModelSource.at(path, config)
    is_continued = "keys" in earlier.metadata and Adapters.from_keys(earlier.keys) == Adapters.from_keys(keys)
    if is_continued and earlier.keys["run_name"] == keys["run_name"] and path in earlier.keys.values():
        raise Refusal(f"The run began from {path}, which has since been replaced by the run itself. {_WHOLE}")
    return _first_weights(earlier.keys, config) if is_continued else _Base(earlier, keys["use_ema"])


def _with_samples(named: _Base, samples: Samples, config: Config, model: Transformer, theirs: HfConfig) -> ModelSource:
    """Returns the base, or that checkpoint of it, which has the frozen weights and computes the same with them."""
    path = named.source.path
    if not named.source.hf and not storage.locate(path).exists():
        raise Refusal(f"The adapters' base {path} is gone, or not found from this folder. {_WHOLE}")
    if named.source.hf and named.source.hf.adapter_config() is not None:
        raise Refusal(f"The adapters' base {path} holds an adapter too, which would be applied first. {_WHOLE}")
    devices = list(model.execution.layout.mesh.devices.flat)
    differences: list[str] = []
    for candidate in _candidates(named.source, config):
        is_described = candidate.hf or candidate.keys  # Another program's checkpoint has no keys.
        base = build_model(config_for_teacher(config, candidate.path), devices) if is_described else model
        differences = comparison.differences(model.spec, base.spec)
        if not differences and adapter_base.has_samples(
            candidate.read_weights(base, named.use_ema), base, theirs, samples
        ):
            return candidate
    if differences:
        raise Refusal(f"Unlike {path}, the run has {', '.join(differences)}, which an adapter cannot carry. {_WHOLE}")
    raise Refusal(f"{path} no longer has the weights that the adapters were trained on. {_WHOLE}")


def _candidates(source: ModelSource, config: Config) -> Iterator[ModelSource]:
    """A run's folder stood for its newest checkpoint at the time, which may be any of them now."""
    if source.run is None or not source.is_whole_run:
        yield source
        return
    for step in reversed(trees.saved_steps(source.run.checkpoints)):
        yield ModelSource.at(str(source.run.checkpoints / str(step)), config)


def _naming(base: ModelSource) -> dict[str, Any]:
    """Returns the fields of PEFT's config that find the base from any folder, and whatever is added to it later."""
    if base.hf and base.hf.commit:
        name = base.hf.location.removeprefix("hf://").strip("/").partition("@")[0]
        return {"base_model_name_or_path": name, "revision": base.hf.commit}
    path = str(storage.locate(base.path))
    if not base.hf:
        console.say(f"note: the adapter's base is the checkpoint {path}. Export that too, for PEFT to load it.")
    return {"base_model_name_or_path": path}
