"""Moves tokens to their experts and back, within a device. Rows are only ever gathered.

Arrays of choices are [top_k, tokens]. A TPU would pad a short last axis, and would flatten it element by element.
"""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax


def take(rows: jax.Array, index: jax.Array, missing: int = 0) -> jax.Array:
    """Returns `rows[index]`, with `missing` past the end. The gather stays in bounds, as `max_checkify` demands."""
    present = jnp.expand_dims(index < len(rows), range(index.ndim, index.ndim + rows.ndim - 1))
    return jnp.where(present, rows.at[jnp.minimum(index, len(rows) - 1)].get(mode="promise_in_bounds"), missing)


def rank_in_groups(groups: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Returns how many earlier entries are in each entry's group, and the sizes of the first `count` groups."""
    flat = groups.ravel()
    sizes = jnp.sum(flat[:, None] == jnp.arange(count), axis=0, dtype=jnp.int32)
    places = jnp.argsort(jnp.argsort(flat, stable=True))
    return (places - take(jnp.cumsum(sizes) - sizes, flat)).reshape(groups.shape), sizes


def all_to_all(x: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    """Cuts the first axis into one part for each peer, and returns the parts that the peers have for this device."""
    return lax.all_to_all(x, mesh_axes, split_axis=0, concat_axis=0, tiled=True)


class Slots(NamedTuple):
    """Gives each of a token's choices a row of a buffer. In both directions, an index past the end stands for none."""

    of_choice: jax.Array  # [top_k, tokens]
    choice_in: jax.Array  # [slots], into the flattened choices.

    @classmethod
    def of(cls, wanted: jax.Array, placed: jax.Array, count: int) -> "Slots":
        """Puts the choices that are `placed` into the slots that they have `wanted`, out of `count`."""
        of_choice = jnp.where(placed, wanted, count)
        empty = jnp.full(count + 1, wanted.size, jnp.int32)
        return cls(of_choice, empty.at[of_choice.ravel()].set(jnp.arange(wanted.size))[:count])

    def fill(self, rows: jax.Array) -> jax.Array:
        """Takes [tokens, embed] to [slots, embed], with zeros in the empty slots."""
        return _gather_sum(rows, self._token_in[None], self.of_choice)

    def fill_weights(self, weights: jax.Array) -> jax.Array:
        """Takes the routing weights [top_k, tokens] to [slots, 1]."""
        return _gather_sum(weights.reshape(-1, 1), self.choice_in[None], self.of_choice.reshape(1, -1))

    def combine(self, buffer: jax.Array) -> jax.Array:
        """Takes [slots, embed] to [tokens, embed], by adding up each token's slots."""
        return _gather_sum(buffer, self.of_choice, self._token_in[None])

    @property
    def _token_in(self) -> jax.Array:
        tokens = self.of_choice.shape[1]
        return jnp.where(self.choice_in < self.of_choice.size, self.choice_in % tokens, tokens)


@jax.custom_vjp
def _gather_sum(rows: jax.Array, sources: jax.Array, readers: jax.Array) -> jax.Array:
    """Row i of the result is the sum of `rows[sources[:, i]]`.

    `readers[:, j]` lists the results that read row j, so that the gradient is a gather too, not a slow scatter.
    """
    return take(rows, sources).sum(0)


def _gather_sum_forward(rows: jax.Array, sources: jax.Array, readers: jax.Array) -> tuple[jax.Array, jax.Array]:
    return _gather_sum(rows, sources, readers), readers


def _gather_sum_backward(readers: jax.Array, grad: jax.Array) -> tuple[jax.Array, None, None]:
    return take(grad, readers).sum(0), None, None


_gather_sum.defvjp(_gather_sum_forward, _gather_sum_backward)


class Operands(NamedTuple):
    """What the result of the experts is differentiated by."""

    rows: jax.Array  # [tokens, embed]
    weights: jax.Array  # [top_k, tokens], from the router.
    kernels: Any  # The matrices of this device's experts.


class Runs(Protocol):
    """One device's experts, which take their tokens sorted into one run for each."""

    @property
    def experts(self) -> int:
        """Their number."""

    def aligned(self, sizes: jax.Array) -> jax.Array:
        """Returns the rows that runs of so many tokens take up. Those that are left over must be zeros."""

    def padded_rows(self, rows: int) -> int:
        """Returns the rows of a buffer that holds this many tokens, whichever experts they are for."""

    def apply(self, rows: jax.Array, weights: jax.Array, sizes: jax.Array, kernels: Any) -> jax.Array:
        """Returns each row's output times its routing weight [rows, 1]. Past the last run it may be anything."""


def in_runs(runs: Runs, experts: jax.Array, operands: Operands) -> jax.Array:
    """Returns the weighted sum [tokens, embed] of the outputs of `experts`. A choice of none here adds nothing."""
    ranks, sizes = rank_in_groups(experts, runs.experts)
    sizes = runs.aligned(sizes)
    starts = jnp.cumsum(sizes) - sizes
    slots = Slots.of(take(starts, experts) + ranks, experts < runs.experts, runs.padded_rows(experts.size))
    outputs = runs.apply(slots.fill(operands.rows), slots.fill_weights(operands.weights), sizes, operands.kernels)
    return slots.combine(outputs)
