"""Moves tokens to their experts and back, within a device and between devices. Rows are only ever gathered."""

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
    """`rows[index]`, with `missing` past the end. The gather itself stays in bounds, as `max_checkify` demands."""
    present = jnp.expand_dims(index < len(rows), range(index.ndim, index.ndim + rows.ndim - 1))
    return jnp.where(present, rows.at[jnp.minimum(index, len(rows) - 1)].get(mode="promise_in_bounds"), missing)


def rank_in_groups(groups: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """How many earlier entries are in each entry's group, and the sizes of the first `count` groups."""
    flat = groups.ravel()
    sizes = jnp.sum(flat[:, None] == jnp.arange(count), axis=0, dtype=jnp.int32)
    places = jnp.argsort(jnp.argsort(flat, stable=True))
    return (places - take(jnp.cumsum(sizes) - sizes, flat)).reshape(groups.shape), sizes


def weighted_sum(outputs: jax.Array, weights: jax.Array) -> jax.Array:
    """[rows, choices, embed] to [rows, embed]."""
    return jnp.sum(outputs * weights[..., None], axis=1).astype(outputs.dtype)


class Slots(NamedTuple):
    """Gives choices their own rows of a buffer. In both directions, an index past the end stands for none."""

    of_choice: jax.Array  # [rows, choices]
    choice_in: jax.Array  # [slots], into the flattened choices.

    @classmethod
    def of(cls, wanted: jax.Array, placed: jax.Array, count: int) -> "Slots":
        of_choice = jnp.where(placed, wanted, count)
        empty = jnp.full(count + 1, wanted.size, jnp.int32)
        return cls(of_choice, empty.at[of_choice.ravel()].set(jnp.arange(wanted.size))[:count])

    def fill(self, rows: jax.Array) -> jax.Array:
        return _gather(rows, self.choice_in // self.of_choice.shape[1], self.of_choice)

    def read(self, buffer: jax.Array) -> jax.Array:
        return _gather(buffer, self.of_choice, self.choice_in[:, None])


@jax.custom_vjp
def _gather(rows: jax.Array, index: jax.Array, readers: jax.Array) -> jax.Array:
    """`readers` lists who reads each row, so that the gradient is a gather too, not a slow scatter."""
    return take(rows, index)


def _gather_backward(readers: jax.Array, grad: jax.Array) -> tuple[jax.Array, None, None]:
    return take(grad.reshape(-1, grad.shape[-1]), readers).sum(1), None, None


_gather.defvjp(lambda rows, index, readers: (_gather(rows, index, readers), readers), _gather_backward)


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Expert parallelism, inside `shard_map`: tokens go by all-to-all to the device that holds their expert.

    A buffer for the worst case would grow with the number of peers. This one has a fixed size, and whatever does not
    fit goes in further rounds, so that no token is dropped.
    """

    local: Callable[[jax.Array, jax.Array, Any], jax.Array]  # Runs this device's experts.
    axes: tuple[str, ...]
    peers: int
    experts: int

    def __call__(self, rows: jax.Array, experts: jax.Array, weights: jax.Array, kernels: Any) -> jax.Array:
        ranks, sizes = rank_in_groups(experts // self._each, self.peers)
        operands, room = (rows, weights, kernels), self._room(experts)
        y = self._round(0, experts, ranks, operands)
        if room >= self._most(experts):
            return y
        rounds = lax.pmax(-(-sizes.max() // room), self.axes)
        return y + _further_rounds(self, rounds, experts, ranks, operands)

    @property
    def _each(self) -> int:
        return self.experts // self.peers

    def _most(self, experts: jax.Array) -> int:
        return len(experts) * min(experts.shape[1], self._each)

    def _room(self, experts: jax.Array) -> int:
        return min(8 * math.ceil(_HEADROOM * experts.size / self.peers / 8), self._most(experts))

    def _round(self, index: Any, experts: jax.Array, ranks: jax.Array, operands: Any) -> jax.Array:
        (rows, weights, kernels), room = operands, self._room(experts)
        peer, expert = jnp.divmod(experts, self._each)
        due = (peer < self.peers) & (ranks // room == index)
        slots = Slots.of(peer * room + ranks % room, due, self.peers * room)
        swap = functools.partial(lax.all_to_all, axis_name=self.axes, split_axis=0, concat_axis=0, tiled=True)
        wanted = take(expert.ravel(), slots.choice_in, self._each)
        outputs = self.local(swap(slots.fill(rows)), swap(wanted)[:, None], kernels)
        return weighted_sum(slots.read(swap(outputs[:, 0])), weights)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _further_rounds(exchange: Exchange, rounds: jax.Array, experts: jax.Array, ranks: jax.Array, operands: Any) -> Any:
    """Autodiff cannot reverse a loop of unknown length, so the backward pass runs each round again."""
    zeros = jnp.zeros_like(operands[0])
    return lax.fori_loop(1, rounds, lambda index, y: y + exchange._round(index, experts, ranks, operands), zeros)


def _further_backward(exchange: Exchange, saved: Any, grad: jax.Array) -> tuple[Any, ...]:
    rounds, experts, ranks, operands = saved

    def add(index: jax.Array, totals: Any) -> Any:
        pull_back = jax.vjp(functools.partial(exchange._round, index, experts, ranks), operands)[1]
        return jax.tree.map(jnp.add, totals, pull_back(grad)[0])

    return None, None, None, lax.fori_loop(1, rounds, add, jax.tree.map(jnp.zeros_like, operands))


_further_rounds.defvjp(lambda exchange, *inputs: (_further_rounds(exchange, *inputs), inputs), _further_backward)
