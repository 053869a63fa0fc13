"""Values in few bits, with a scale: for weights and for the cache. Products still run in the compute type."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from etils import epath

from MaxText.errors import Refusal
from MaxText.model.weights import Tree, path_name
from MaxText.pyconfig.sections.quantization import QuantizationKeys

_DEFAULT = "__default__"


class Quantized(NamedTuple):
    values: Any
    scale: Any  # float32, and of size 1 along the axes that share it.

    def widened(self, dtype: jnp.dtype) -> jax.Array:
        return (self.values.astype(jnp.float32) * self.scale).astype(dtype)


def quantize(x: jax.Array, kind: str, axes: tuple[int, ...]) -> Quantized:
    """`kind` is fp8, or int2 to int8."""
    x = x.astype(jnp.float32)
    largest = 448 if kind == "fp8" else 2 ** (int(kind[3:]) - 1) - 1
    scale = jnp.maximum(jnp.abs(x).max(axes, keepdims=True), 1e-30) / largest
    if kind == "fp8":
        return Quantized((x / scale).astype(jnp.float8_e4m3fn), scale)
    return Quantized(jnp.round(x / scale).astype(jnp.int4 if largest < 8 else jnp.int8), scale)


def is_quantized(leaf: Any) -> bool:
    return isinstance(leaf, Quantized)


def widen(tree: Any, dtype: jnp.dtype) -> Any:
    return jax.tree.map(lambda leaf: leaf.widened(dtype) if is_quantized(leaf) else leaf, tree, is_leaf=is_quantized)


def weight_quantizer(keys: QuantizationKeys, weights: Tree) -> Callable[[Tree], Tree]:
    """Gives each output of each of the layers' matrices its own scale."""
    widths = _read_widths(keys.quant_cfg_path) if keys.quantization == "intmp" else {_DEFAULT: keys.quantization}
    names = [path_name(path).removesuffix("/kernel") for path, _ in jax.tree.leaves_with_path(weights)]
    for pattern in widths.keys() - {_DEFAULT}:
        if not any(re.fullmatch(pattern, name) for name in names):
            raise Refusal(f"{keys.quant_cfg_path}: {pattern} matches no weight. They have names such as {names[-2]}.")

    def one(path: Any, weight: Any, value: jax.Array) -> Any:
        name = path_name(path)
        matching = (kind for pattern, kind in widths.items() if re.fullmatch(pattern, name.removesuffix("/kernel")))
        kind = next(matching, widths.get(_DEFAULT))
        return quantize(value, kind, weight.stored_input_axes) if kind and weight.is_layer_matrix else value

    return lambda params: jax.tree.map_with_path(one, weights, params)


def _read_widths(path: str) -> dict[str, str]:
    form = '{"PATTERN": {"w_bits": 2 to 8}, "__default__": {"w_bits": 8}}'
    try:
        rules = json.loads(epath.Path(path).read_bytes())
        widths = {re.compile(pattern).pattern: rule.pop("w_bits") for pattern, rule in rules.items()}
    except (OSError, ValueError, KeyError, AttributeError, TypeError, re.error) as error:
        raise Refusal(f"quant_cfg_path={path} cannot be read ({error}). It should be JSON such as {form}.") from None
    for pattern, bits in widths.items():
        if rules[pattern] or bits not in range(2, 9):
            raise Refusal(f"{path}: {pattern} asks for {rules[pattern] or bits}, but only this form works: {form}.")
    return {pattern: f"int{int(bits)}" for pattern, bits in widths.items()}
