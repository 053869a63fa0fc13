"""Low-rank adapters (LoRA). A matrix `NAME` acts as NAME + scale * NAME_lora_a . NAME_lora_b."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from MaxText.errors import Refusal
from MaxText.kernels.matmul import Matmul
from MaxText.model.weights import ZEROS, Init, Tree, WeightSpec

DOWN = "_lora_a"  # [*side by side, *inputs, rank]. Each expert, and each part of a fused projection, has its own.
UP = "_lora_b"  # [*side by side, rank, *outputs]
_DEFAULT_RANK = 8
# All but Mamba's output projection. Its kernels in PyTorch would skip that adapter, so PEFT may refuse it.
_DEFAULT_PATTERN = r"^(?!.*/mamba\w*/out/)"


@dataclasses.dataclass(frozen=True)
class Adapters:
    """Which of the layers' matrices have adapters, and of what size."""

    rank: int
    alpha: float
    pattern: str = ""  # A regular expression that is found in their names.

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> "Adapters | None":
        """Takes a config's keys, or those that a run of any version has saved."""
        if not keys.get("enable_lora"):
            return None
        rank = keys["lora_rank"] or _DEFAULT_RANK
        return cls(rank, keys["lora_alpha"] or float(rank), keys["lora_module_path"])

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def beside(self, layer: Tree, prefix: str) -> Tree:
        """Returns a layer's `WeightSpec`s with those of its adapters. Its names follow `prefix` in the model's."""
        weights = traverse_util.flatten_dict(layer, sep="/")
        for name, weight in list(weights.items()):
            if weight.role == "matrix" and weight.input_axes and self._covers(f"{prefix}/{name}"):
                weights[name + DOWN], weights[name + UP] = _factors(weight, self.rank)
        return traverse_util.unflatten_dict(weights, sep="/")

    def attached(self, block: Tree, weights: Tree) -> Tree:
        """Returns a block's values as its modules bind them: with each adapter inside its matrix's entry."""
        values = traverse_util.flatten_dict(block, sep="/")
        for name, weight in traverse_util.flatten_dict(weights, sep="/").items():
            if name + DOWN in values:
                values[name] = Adapted(weight, values[name], values.pop(name + DOWN), values.pop(name + UP), self.scale)
        return traverse_util.unflatten_dict(values, sep="/")

    def merged(self, weight: WeightSpec, matrix: jax.Array, down: jax.Array, up: jax.Array) -> jax.Array:
        """Returns a stored matrix, of all layers, with its adapter added in float32."""

        def of_layer(matrix: jax.Array, down: jax.Array, up: jax.Array) -> jax.Array:
            return Adapted(weight, matrix, down, up, self.scale)[...]

        return jax.vmap(of_layer, weight.layer_axis, weight.layer_axis)(matrix, down, up)

    def _covers(self, name: str) -> bool:
        try:
            return bool(re.search(self.pattern or _DEFAULT_PATTERN, name))
        except re.error as error:
            raise Refusal(f"lora_module_path: {self.pattern!r} is not a regular expression: {error}.") from None


@dataclasses.dataclass(frozen=True)
class Adapted:
    """One layer's matrix with its adapter. `Dense` multiplies by each; any other module reads it as their sum."""

    weight: WeightSpec
    matrix: jax.Array
    down: jax.Array
    up: jax.Array
    scale: float

    def __getitem__(self, index: Any) -> jax.Array:
        weight = self.weight
        rank = len(weight.shape)  # The label of an axis is its place in the matrix, so this one is free.
        down_axes = [*weight.batch_axes, *weight.input_axes, rank]
        up_axes = [*weight.batch_axes, rank, *_output_axes(weight)]
        change = jnp.einsum(self.down, down_axes, self.up, up_axes, list(range(rank)), precision="highest")
        return (self.matrix.astype(jnp.float32) + self.scale * change)[index]

    def product(self, matmul: Matmul, x: jax.Array) -> jax.Array:
        """Maps [..., *inputs] to [..., *outputs]. The matrix's gradient is never formed."""
        contracted = len(self.weight.input_axes)
        plain = dataclasses.replace(matmul, quantized=None)

        def change(down: jax.Array, up: jax.Array) -> jax.Array:
            return plain(plain(x, down, contracted) * self.scale, up)

        y = matmul(x, self.matrix, contracted)
        if not self.weight.batch_axes:
            return y + change(self.down, self.up)
        return y + jnp.stack(list(map(change, self.down, self.up)), axis=x.ndim - contracted)


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def _output_axes(weight: WeightSpec) -> list[int]:
    return [axis for axis in range(len(weight.shape)) if axis not in weight.batch_axes + weight.input_axes]


def _factors(weight: WeightSpec, rank: int) -> tuple[WeightSpec, WeightSpec]:
    """Returns a matrix's two factors. The first starts with PEFT's variance and the second at zero."""
    side_by_side = len(weight.batch_axes)

    def factor(axes: list[int | None], inputs: int, init: Init) -> WeightSpec:
        return WeightSpec(
            shape=tuple(rank if axis is None else weight.shape[axis] for axis in axes),
            axes=tuple(None if axis is None else weight.axes[axis] for axis in axes),
            init=init,
            role="matrix",
            input_axes=tuple(range(side_by_side, side_by_side + inputs)),
            batch_axes=tuple(range(side_by_side)),
            frozen=weight.frozen,
        )

    fan_in = math.prod(weight.shape[axis] for axis in weight.input_axes)
    first = Init("truncated", (3 * fan_in) ** -0.5)
    down = factor([*weight.batch_axes, *weight.input_axes, None], len(weight.input_axes), first)
    return down, factor([*weight.batch_axes, None, *_output_axes(weight)], 1, ZEROS)
