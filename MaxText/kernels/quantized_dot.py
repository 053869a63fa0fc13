"""Training with 8-bit matmuls, forward and backward, with a scale for each row and column, through qwix."""

import dataclasses
import importlib.util

import jax
import jax.numpy as jnp

from MaxText import private
from MaxText.errors import Refusal

# The types of the operands, and of the gradients, which need the wider range.
_TYPES = {"int8": (jnp.int8, jnp.int8), "fp8": (jnp.float8_e4m3fn, jnp.float8_e5m2)}


@dataclasses.dataclass(frozen=True)
class QuantizedDot:
    """[tokens, inputs] times [inputs, outputs]. Scales come from each call's own values, so there is no state."""

    kind: str
    token_shards: int = 1  # Separate scales along the tokens, in the weight's gradient.

    def __post_init__(self) -> None:
        if not importlib.util.find_spec("qwix"):
            raise Refusal(f"quantization={self.kind} needs qwix: pip install 'maxloom[quantize]'")

    def __call__(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        operand, gradient = _TYPES[self.kind]
        if len(x) % self.token_shards:
            raise Refusal(f"quantization_local_shard_count={self.token_shards} does not divide {len(x)} tokens.")
        return private.qwix_dot(
            x,
            weight,
            lhs_qtype=operand,
            rhs_qtype=operand,
            dlhs_grad_qtype=gradient,
            drhs_grad_qtype=gradient,
            drhs_tile_size=len(x) // self.token_shards if self.token_shards > 1 else None,
        )
