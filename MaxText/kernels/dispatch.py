"""Moves tokens to their experts and back, within a device and between devices. Rows are only ever gathered.

Arrays of choices are [top_k, tokens]. A TPU would pad a short last axis, and would flatten it element by element.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_HEADROOM = 1.5  # One round of an exchange carries this multiple of an even share to each peer.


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


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Expert parallelism, inside `shard_map`: tokens go by all-to-all to the device that holds their expert.

    A buffer for the worst case would grow with the number of peers. This one has a fixed size, and whatever does not
    fit goes in further rounds, so that no token is dropped.
    """

    run_local: Callable[[jax.Array, Operands], jax.Array]  # As `__call__`, for this device's experts alone.
    mesh_axes: tuple[str, ...]
    peers: int
    experts: int

    def __call__(self, experts: jax.Array, operands: Operands) -> jax.Array:
        """Returns the weighted sum [tokens, embed] of the outputs of `experts` [top_k, tokens]."""
        ranks, sizes = rank_in_groups(experts // self._experts_per_peer, self.peers)
        room = self._room(experts)
        y = self.round(0, experts, ranks, operands)
        if room >= self._most_for_one_peer(experts):
            return y
        rounds = lax.pmax(-(-sizes.max() // room), self.mesh_axes)
        return y + _further_rounds(self, rounds, experts, ranks, operands)

    def round(self, index: Any, experts: jax.Array, ranks: jax.Array, operands: Operands) -> jax.Array:
        """Sends out, runs and brings back the choices whose rank among those for their peer falls in this round."""
        room = self._room(experts)
        peer, local_expert = jnp.divmod(experts, self._experts_per_peer)
        due = (peer < self.peers) & (ranks // room == index)
        slots = Slots.of(peer * room + ranks % room, due, self.peers * room)
        wanted = take(local_expert.ravel(), slots.choice_in, missing=self._experts_per_peer)
        received = Operands(
            all_to_all(slots.fill(operands.rows), self.mesh_axes),
            all_to_all(slots.fill_weights(operands.weights), self.mesh_axes).T,
            operands.kernels,
        )
        outputs = self.run_local(all_to_all(wanted, self.mesh_axes)[None], received)
        return slots.combine(all_to_all(outputs, self.mesh_axes))

    @property
    def _experts_per_peer(self) -> int:
        return self.experts // self.peers

    def _most_for_one_peer(self, experts: jax.Array) -> int:
        top_k, tokens = experts.shape
        return tokens * min(top_k, self._experts_per_peer)

    def _room(self, experts: jax.Array) -> int:
        """Returns the rows that one round carries to one peer."""
        with_headroom = 8 * math.ceil(_HEADROOM * experts.size / self.peers / 8)
        return min(with_headroom, self._most_for_one_peer(experts))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _further_rounds(
    exchange: Exchange, rounds: jax.Array, experts: jax.Array, ranks: jax.Array, operands: Operands
) -> jax.Array:
    """Adds up rounds 1 and on. Autodiff cannot reverse a loop of unknown length, so the backward pass repeats each."""

    def add(index: jax.Array, y: jax.Array) -> jax.Array:
        return y + exchange.round(index, experts, ranks, operands)

    with jax.named_scope("exchange_rounds"):
        return lax.fori_loop(1, rounds, add, jnp.zeros_like(operands.rows))


def _further_forward(exchange: Exchange, *inputs: Any) -> tuple[jax.Array, Any]:
    return _further_rounds(exchange, *inputs), inputs


def _further_backward(exchange: Exchange, saved: Any, grad: jax.Array) -> tuple[None, None, None, Operands]:
    rounds, experts, ranks, operands = saved

    def add(index: jax.Array, totals: Operands) -> Operands:
        _, pull_back = jax.vjp(functools.partial(exchange.round, index, experts, ranks), operands)
        return jax.tree.map(jnp.add, totals, pull_back(grad)[0])

    with jax.named_scope("exchange_rounds"):
        return None, None, None, lax.fori_loop(1, rounds, add, jax.tree.map(jnp.zeros_like, operands))


_further_rounds.defvjp(_further_forward, _further_backward)
