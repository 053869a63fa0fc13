"""Weights for inference: the type that they are computed in, and their quantization."""

from collections.abc import Sequence
from typing import Any

import jax

from MaxText import console, pytrees, storage
from MaxText.errors import Refusal
from MaxText.export import model as export
from MaxText.inference.quantized import Quantized, weight_quantizer
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree, WeightSpec, path_name
from MaxText.pyconfig import Config
from MaxText.store import trees
from MaxText.store.run_store import RunStore
from MaxText.store.source import ModelSource
from MaxText.store.weights import initial_params

_STORED = "quantized_params"  # Not `params`, so that nothing takes them for ordinary weights.


def with_exact_type_on_cpu(config: Config, devices: Sequence[Any]) -> Config:
    """Returns the keys with `dtype=float32` for float32 weights on a CPU, unless the user has chosen a type.

    A narrower type changes greedy text, and pays only on an accelerator. Saved prompts are valid for one type alone.
    """
    keys = config.precision
    if "dtype" in config.given or keys.weight_dtype != "float32" or keys.dtype == "float32":
        return config
    if devices[0].platform == "cpu" and not config.decode.prefill_cache_dir:
        return config.replace(dtype="float32")
    console.say(f"note: the model computes in {keys.dtype}. dtype=float32 does not round.")
    return config


def params_for_inference(config: Config, model: Transformer) -> Tree:
    """Returns the weights at `load_parameters_path`, quantized if the keys ask for it. Saves those if asked to."""
    keys = config.quantization
    path = config.checkpoint.load_parameters_path
    if keys.checkpoint_is_quantized:
        if config.checkpoint.use_ema:
            raise Refusal("use_ema=true, but quantized weights hold no average. Give it when they are quantized.")
        return _read_quantized(path, model)
    if ModelSource.of(config).keys.get("checkpoint_is_quantized"):
        raise Refusal(f"{path} holds quantized weights. Add checkpoint_is_quantized=true.")
    params = initial_params(config, model)
    if keys.quantization:
        params = jax.jit(weight_quantizer(keys, model.weights))(params)
    if keys.save_quantized_params_path:
        target = RunStore(storage.locate(keys.save_quantized_params_path))
        saved = config.replace(checkpoint_is_quantized=True, save_quantized_params_path="")
        export.write_as_new_run(target, saved, {_STORED: pytrees.plain(params)})
    return params


def _read_quantized(path: str, model: Transformer) -> Tree:
    """Returns stored weights. The checkpoint says which of them are quantized, and to which type."""
    items = trees.find_items(path)
    layout = model.execution.layout
    stored = pytrees.flat(trees.stored_shapes(items).get(_STORED, {}))
    if not stored:
        raise Refusal(f"checkpoint_is_quantized=true, but save_quantized_params_path did not write {path}.")

    def array(name: str, weight: WeightSpec, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
        dtype = stored[name].dtype if name in stored else "float32"  # `restore` refuses one that is missing.
        return jax.ShapeDtypeStruct(shape, dtype, sharding=layout.sharding(weight.stored_axes, shape))

    def wanted(tree_path: object, weight: WeightSpec) -> object:
        name = path_name(tree_path)
        if f"{name}/values" not in stored:
            return array(name, weight, weight.stored_shape)
        values = array(f"{name}/values", weight, weight.stored_shape)
        scale_shape = stored.get(f"{name}/scale", values).shape
        return Quantized(values, array(f"{name}/scale", weight, scale_shape))

    template = jax.tree.map_with_path(wanted, model.weights)
    return pytrees.shaped_like(template, trees.restore(items, {_STORED: pytrees.plain(template)})[_STORED])
