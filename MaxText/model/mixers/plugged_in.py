"""What a plug-in's token mixer is written against, and how the block runs it. `MaxText.api` exports two classes."""

import abc
import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.model.execution import Context, Execution, LayerCache
from MaxText.model.pattern import Layer
from MaxText.model.spec import MixerCost, MixerSpec, ModelSpec
from MaxText.model.weights import Init, declare
from MaxText.pyconfig import Config
from MaxText.pyconfig.extensions import KeyView


@dataclasses.dataclass(frozen=True)
class Weight:
    """One weight of one layer of a `Mixer`.

    Attributes:
        shape: Its shape. A matrix has its input as the first axis.
        axes: A name from `logical_axis_rules`, or None, for each axis. "embed" and "mlp" shard as an MLP's axes do.
        role: Muon, quantization for inference and the FLOP count take up a "matrix", and leave a "vector" alone.
        std: If positive, the first values are normal with this standard deviation.
        constant: Otherwise, they all have this value.
    """

    shape: tuple[int, ...]
    axes: tuple[str | None, ...]
    role: Literal["matrix", "vector"] = "matrix"
    std: float = 0.0
    constant: float = 0.0


class Mixer(abc.ABC):
    """A token mixer: what takes the place of attention in a block. The block adds the norm and the residual.

    It needs no code for decoding. The cache keeps its last `window` inputs, and it is called on those.
    """

    window: int = 0  # How many tokens one output depends on, its own included. 0: all earlier ones.

    @abc.abstractmethod
    def weights(self) -> Mapping[str, Weight]:
        """Returns the weights of one layer, by name."""

    @abc.abstractmethod
    def __call__(
        self, weights: Mapping[str, jax.Array], x: jax.Array, positions: jax.Array, segment_ids: jax.Array
    ) -> jax.Array:
        """Maps `x` [batch, length, embed] to the same shape. `x` and the weights have the run's `dtype`.

        `positions` and `segment_ids` are [batch, length]. An output may depend only on tokens that are not later and
        have its segment id: a sequence holds several documents, and segment 0 is padding.
        """

    def flops(self, length: int) -> float:
        """Returns the forward and backward FLOPs for one token, apart from the matmuls with the matrices."""
        return 0.0


@dataclasses.dataclass(frozen=True)
class PluggedInSpec(MixerSpec):
    """A plug-in's `Mixer`. The KV cache holds its inputs."""

    name: str
    embed: int
    definition: Mixer = dataclasses.field(compare=False, repr=False)
    window: int = 0

    @property
    def cached_shapes(self) -> tuple[tuple[int, int], ...]:
        return ((1, self.embed),)

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        return PluggedIn(self, execution)

    def cost(self, embed: int, length: int) -> MixerCost:
        shapes = [weight.shape for weight in self.definition.weights().values() if weight.role == "matrix"]
        outputs = sum(math.prod(shape[1:]) for shape in shapes)
        return MixerCost(sum(map(math.prod, shapes)), self.definition.flops(length), activations=2 * outputs)


def build(name: str, config: Config, layer: Layer) -> PluggedInSpec:
    mixer = config.extensions.mixers[name](KeyView(config.flat()), layer.embed)
    if not isinstance(mixer, Mixer):
        raise Refusal(f"The mixer {name} is {mixer!r:.60}. Make it an instance of a subclass of api.Mixer.")
    return PluggedInSpec(name, layer.embed, mixer, mixer.window)


class PluggedIn(nnx.Module):
    """Declares the weights that the plug-in asks for, and decodes by running it on the inputs in the cache."""

    def __init__(self, spec: PluggedInSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        self.weight_names = tuple(spec.definition.weights())
        for name, weight in spec.definition.weights().items():
            self._check(name, weight)
            init = Init("normal", weight.std) if weight.std else Init("constant", weight.constant)
            input_axes = (0,) if weight.role == "matrix" else ()
            setattr(self, name, declare(tuple(weight.shape), tuple(weight.axes), init, weight.role, input_axes))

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
