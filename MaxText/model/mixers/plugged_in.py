"""Runs a plug-in's mixer inside the block."""

import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.mixers.base import Mixer, MixerCost
from MaxText.model.spec import ModelSpec, PluggedInSpec
from MaxText.model.user_mixer import Weight
from MaxText.model.weights import Init, declare


class PluggedIn(Mixer):
    """Declares the weights that the plug-in asks for, and decodes by running it on the inputs in the cache."""

    stored_name = "mixer"
    spec: PluggedInSpec

    def __init__(self, spec: PluggedInSpec, model: ModelSpec, execution: Execution) -> None:
        super().__init__(spec, model, execution)
        self.weight_names = tuple(spec.definition.weights())
        for name, weight in spec.definition.weights().items():
            self._check(name, weight)
            init = Init("normal", weight.std) if weight.std else Init("constant", weight.constant)
            input_axes = (0,) if weight.role == "matrix" else ()
            setattr(self, name, declare(tuple(weight.shape), tuple(weight.axes), init, weight.role, input_axes))

    @staticmethod
    def cost(spec: PluggedInSpec, embed: int, length: int) -> MixerCost:
        shapes = [weight.shape for weight in spec.definition.weights().values() if weight.role == "matrix"]
        outputs = sum(math.prod(shape[1:]) for shape in shapes)
        return MixerCost(sum(map(math.prod, shapes)), spec.definition.flops(length), activations=2 * outputs)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None) -> tuple[jax.Array, LayerCache | None]:
        positions = context.positions
        if cache is None:
            segment_ids = jnp.ones_like(positions) if context.segment_ids is None else context.segment_ids
            return checkpoint_name(self._mix(x, positions, segment_ids), "out_proj"), None
        inputs, input_positions, cache = cache.recent_inputs(x, positions)
        is_written = input_positions <= positions[:, -1:]
        outputs = self._mix(inputs, input_positions, is_written.astype(jnp.int32))
        new_indices = positions - input_positions[:, :1]
        return jnp.take_along_axis(outputs, new_indices[..., None], axis=1), cache

    def _mix(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
        weights = {name: getattr(self, name)[...].astype(x.dtype) for name in self.weight_names}
        y = self.spec.definition(weights, x, positions, segment_ids)
        if y.shape != x.shape:
            raise Refusal(
                f"The mixer {self.spec.name} maps {list(x.shape)} to {list(y.shape)}. It must keep the shape."
            )
        return y.astype(x.dtype)

    def _check(self, name: str, weight: Weight) -> None:
        about = f"The weight {name!r} of the mixer {self.spec.name}"
        if not name.isidentifier() or name.startswith("_") or hasattr(self, name):
            raise Refusal(f"{about} needs another name: a word such as kernel, and not one that the block uses.")
        if len(weight.axes) != len(weight.shape):
            raise Refusal(f"{about} has the shape {weight.shape}, but the axes {weight.axes}. Give one for each.")
        if weight.role not in ("matrix", "vector") or (weight.role == "matrix" and len(weight.shape) < 2):
            raise Refusal(f"{about} cannot be a {weight.role!r} of shape {weight.shape}. Set role='vector'.")
        if weight.std and weight.constant:
            raise Refusal(f"{about} has both std and constant. Keep one.")
        known_axes = {axis for axis, _ in self.execution.layout.rules}
        if unknown := [axis for axis in weight.axes if axis is not None and axis not in known_axes]:
            raise Refusal(f"{about} has the axis {unknown[0]!r}, which logical_axis_rules lacks. Add it, or use None.")
