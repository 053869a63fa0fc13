"""Weights for inference, quantized on loading or read as such."""

import jax

from MaxText import storage
from MaxText.checkpoint import trees
from MaxText.errors import Refusal
from MaxText.inference.quantized import Quantized, weight_quantizer
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree, WeightSpec, path_name
from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder
from MaxText.run.trained import export
from MaxText.run.weights import initial_params

_STORED = "quantized_params"  # Not `params`, so that nothing takes them for ordinary weights.


def params_for_inference(config: Config, model: Transformer) -> Tree:
    keys, path = config.quantization, config.checkpoint.load_parameters_path
    if keys.checkpoint_is_quantized:
        return _read(path, model)
    if (run := RunFolder.holding(path)) and run.saved_keys().get("checkpoint_is_quantized"):
        raise Refusal(f"{path} holds quantized weights. Add checkpoint_is_quantized=true.")
    params = initial_params(config, model)
    if keys.quantization:
        params = jax.jit(weight_quantizer(keys, model.weights))(params)
    if keys.save_quantized_params_path:
        target = RunFolder(storage.locate(keys.save_quantized_params_path))
        saved = config.replace(checkpoint_is_quantized=True, save_quantized_params_path="")
        export.write_alone(target, saved, {_STORED: trees.plain(params)})
    return params


def _read(path: str, model: Transformer) -> Tree:
    items, layout = trees.find_items(path), model.execution.layout
    if not (stored := trees.flat(trees.stored_shapes(items).get(_STORED, {}))):
        raise Refusal(f"checkpoint_is_quantized=true, but save_quantized_params_path did not write {path}.")

    def abstract(path: object, weight: WeightSpec) -> object:
        def part(name: str, shape: tuple[int, ...] | None) -> jax.ShapeDtypeStruct:
            found = stored.get(name, jax.ShapeDtypeStruct(weight.stored_shape, "float32"))
            shape = shape or found.shape
            return jax.ShapeDtypeStruct(shape, found.dtype, sharding=layout.sharding(weight.stored_axes, shape))

        if f"{(name := path_name(path))}/values" in stored:
            return Quantized(part(f"{name}/values", weight.stored_shape), part(f"{name}/scale", None))
        return part(name, weight.stored_shape)

    template = jax.tree.map_with_path(abstract, model.weights)
    return trees.shaped_like(template, trees.restore(items, {_STORED: trees.plain(template)})[_STORED])
