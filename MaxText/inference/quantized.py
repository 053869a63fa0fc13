"""Values in few bits, with a scale: for weights and for the cache. Products still run in the compute type."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.model.weights import Tree, WeightSpec, path_name
from MaxText.pyconfig.sections.precision import QuantizationKeys

_DEFAULT = "__default__"  # In quant_cfg_path, the entry for the weights that no pattern matches.
_FP8_MAX = 448  # The largest float8_e4m3fn.


class Quantized(NamedTuple):
    """An array that stands for `values * scale`."""

    values: Any
    scale: Any  # float32, and of size 1 along the axes that share it.

    def dequantized(self, dtype: jnp.dtype) -> jax.Array:
        return (self.values.astype(jnp.float32) * self.scale).astype(dtype)


def quantize(x: jax.Array, kind: str, axes: tuple[int, ...]) -> Quantized:
    """Returns `x` as fp8, or as int2 to int8, scaled by its largest magnitude along `axes`."""
    x = x.astype(jnp.float32)
    magnitude = jnp.maximum(jnp.abs(x).max(axes, keepdims=True), 1e-30)
    if kind == "fp8":
        scale = magnitude / _FP8_MAX
        return Quantized((x / scale).astype(jnp.float8_e4m3fn), scale)
    bits = int(kind.removeprefix("int"))
    scale = magnitude / (2 ** (bits - 1) - 1)
    return Quantized(jnp.round(x / scale).astype(jnp.int4 if bits <= 4 else jnp.int8), scale)


def is_quantized(leaf: Any) -> bool:
    return isinstance(leaf, Quantized)


def dequantize_tree(tree: Any, dtype: jnp.dtype) -> Any:
    """Returns the tree with an array of `dtype` in place of each `Quantized`."""

    def dequantize(leaf: Any) -> Any:
        return leaf.dequantized(dtype) if is_quantized(leaf) else leaf

    return jax.tree.map(dequantize, tree, is_leaf=is_quantized)


def weight_quantizer(keys: QuantizationKeys, weights: Tree) -> Callable[[Tree], Tree]:
    """Returns a function that quantizes the layers' matrices, with a scale for each output of each."""
    if keys.quantization == "intmp":
        kinds = _read_kinds(keys.quant_cfg_path)
    else:
        kinds = {_DEFAULT: keys.quantization.removesuffix("_full")}
    default_kind = kinds.pop(_DEFAULT, None)
    names = [_name(path) for path, _ in jax.tree.leaves_with_path(weights)]
    for pattern in kinds:
        if not any(re.fullmatch(pattern, name) for name in names):
            raise Refusal(f"{keys.quant_cfg_path}: {pattern} matches no weight. They have names such as {names[-2]}.")

    def quantize_weight(path: Any, weight: WeightSpec, value: jax.Array) -> Any:
        matching = [kind for pattern, kind in kinds.items() if re.fullmatch(pattern, _name(path))]
        kind = matching[0] if matching else default_kind
        return quantize(value, kind, weight.stored_input_axes) if kind and weight.is_layer_matrix else value

    return lambda params: jax.tree.map_with_path(quantize_weight, weights, params)


def _name(path: Any) -> str:
    """Returns the name that quant_cfg_path knows a weight by."""
    return path_name(path).removesuffix("/kernel")


def _read_kinds(path: str) -> dict[str, str]:
    """Returns the type, such as int4, for each pattern of a quant_cfg_path file."""
    form = '{"PATTERN": {"w_bits": 2 to 8}, "__default__": {"w_bits": 8}}'
    try:
        rules = json.loads(storage.as_named(path).read_bytes())
        widths = {re.compile(pattern).pattern: rule.pop("w_bits") for pattern, rule in rules.items()}
    except (OSError, ValueError, KeyError, AttributeError, TypeError, re.error) as error:
        raise Refusal(f"quant_cfg_path={path} cannot be read ({error}). It should be JSON such as {form}.") from None
    for pattern, bits in widths.items():
        other_settings = rules[pattern]
        if other_settings or bits not in range(2, 9):
            raise Refusal(f"{path}: {pattern} asks for {other_settings or bits}, but only this form works: {form}.")
    return {pattern: f"int{int(bits)}" for pattern, bits in widths.items()}
