"""Expert parallelism, inside `shard_map`: tokens go by all-to-all to the device that holds their expert, and back.

A buffer for the worst case would grow with the number of peers. Ours have a fixed size, and whatever does not fit
goes in further rounds, so that no token is dropped.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.errors import Refusal
from MaxText.kernels.dispatch import Operands, Runs, Slots, all_to_all, in_runs, rank_in_groups, take

_HEADROOM = 1.5  # One round has room for this multiple of an even share from each peer.
_RAGGED = {"gpu", "tpu"}  # The platforms that have a ragged all-to-all.
FURTHER_ROUNDS = "exchange_rounds"  # The scope of the loop, which runs only when the router is that uneven.


@dataclasses.dataclass(frozen=True)
class ExchangeProblem:
    """What one device asks of an exchange."""

    choices: tuple[int, ...]  # [top_k, tokens]
    embed: int
    experts: int  # On all peers.
    dtype: jnp.dtype
    mesh_axes: tuple[str, ...]


def exchange_named(name: str, platform: str) -> type["Exchange"]:
    """Returns the kind that the key `expert_exchange` names. Where no race has chosen, `auto` is the padded one."""
    if name != "ragged":
        return Exchange
    if platform not in _RAGGED:
        raise Refusal("expert_exchange=ragged needs a GPU or a TPU. Set expert_exchange=auto.")
    return RaggedExchange


@dataclasses.dataclass(frozen=True)
class Exchange:
    """Sends each peer its whole room, used or not, with a plain all-to-all. That runs on every platform."""

    runs: Runs  # This device's experts.
    mesh_axes: tuple[str, ...]
    peers: int

    def __call__(self, experts: jax.Array, operands: Operands) -> jax.Array:
        """Returns the weighted sum [tokens, embed] of the outputs of `experts` [top_k, tokens]."""
        routing, most_for_a_peer = self.route(experts)
        room = self.room(experts)
        if room >= self._most_for_one_peer(experts):
            return self.round(0, experts, routing, operands)
        operands, rest = _further_rounds(self, -(-most_for_a_peer // room), experts, routing, operands)
        return self.round(0, experts, routing, operands) + rest

    def route(self, experts: jax.Array) -> tuple[Any, jax.Array]:
        """Returns what every round needs to know, and the most choices that any device has for any one peer."""
        ranks, sizes = rank_in_groups(experts // self.runs.experts, self.peers)
        return ranks, lax.pmax(sizes.max(), self.mesh_axes)

    def round(self, index: Any, experts: jax.Array, routing: Any, operands: Operands) -> jax.Array:
        """Sends out, runs and brings back the choices whose rank among those for their peer falls in this round."""
        room = self.room(experts)
        peer, local_expert = jnp.divmod(experts, self.runs.experts)
        due = (peer < self.peers) & (routing // room == index)
        slots = Slots.of(peer * room + routing % room, due, self.peers * room)
        wanted = take(local_expert.ravel(), slots.choice_in, missing=self.runs.experts)
        received = Operands(
            all_to_all(slots.fill(operands.rows), self.mesh_axes),
            all_to_all(slots.fill_weights(operands.weights), self.mesh_axes).T,
            operands.kernels,
        )
        outputs = in_runs(self.runs, all_to_all(wanted, self.mesh_axes)[None], received)
        return slots.combine(all_to_all(outputs, self.mesh_axes))

    def room(self, experts: jax.Array) -> int:
        """Returns the rows that one round carries to one peer at most."""
        with_headroom = 8 * math.ceil(_HEADROOM * experts.size / self.peers / 8)
        return min(with_headroom, self._most_for_one_peer(experts))

    def _most_for_one_peer(self, experts: jax.Array) -> int:
        top_k, tokens = experts.shape
        return tokens * min(top_k, self.runs.experts)


class _Routing(NamedTuple):
    """The choices of all devices, as a ragged exchange needs them."""

    ranks: jax.Array  # [top_k, tokens]: of each of this device's choices among those of its expert.
    sizes: jax.Array  # [senders, receivers, a receiver's experts]


class _Slices(NamedTuple):
    """One end of a ragged all-to-all. Each array is [peers * a device's experts]."""

    own_starts: jax.Array
    sizes: jax.Array
    starts_at_peers: jax.Array


class RaggedExchange(Exchange):
    """Sends only the rows in use, each straight to its place in its expert's run. A CPU has no such collective."""

    def route(self, experts: jax.Array) -> tuple[Any, jax.Array]:
        ranks, own_sizes = rank_in_groups(experts, self.peers * self.runs.experts)
        sizes = lax.all_gather(own_sizes.reshape(self.peers, -1), self.mesh_axes)
        return _Routing(ranks, sizes), sizes.sum(-1).max()

    def round(self, index: Any, experts: jax.Array, routing: Any, operands: Operands) -> jax.Array:
        ranks, all_sizes = routing
        room = self.room(experts)
        me = lax.axis_index(self.mesh_axes)
        # A sender's choices for one receiver are in the order of their experts, and a round takes a stretch of those.
        before = _starts(all_sizes, axis=2)
        sent_earlier = jnp.clip(index * room - before, 0, all_sizes)
        sizes = jnp.clip((index + 1) * room - before, 0, all_sizes) - sent_earlier
        at_sender = _starts(sizes.reshape(self.peers, -1), axis=1).reshape(sizes.shape)
        run_sizes = self.runs.aligned(sizes.sum(0))
        at_receiver = _starts(run_sizes, axis=1) + _starts(sizes, axis=0)
        sending = _Slices(at_sender[me].ravel(), sizes[me].ravel(), at_receiver[me].ravel())
        receiving = _Slices(at_receiver[:, me].ravel(), sizes[:, me].ravel(), at_sender[:, me].ravel())

        rank_in_round = ranks - take(sent_earlier[me].ravel(), experts)
        due = (rank_in_round >= 0) & (rank_in_round < take(sending.sizes, experts))
        slots = Slots.of(take(sending.own_starts, experts) + rank_in_round, due, experts.size)
        rows = experts.size, self.runs.padded_rows(self.peers * room)
        outputs = self.runs.apply(
            _moved(self.mesh_axes, rows, slots.fill(operands.rows), sending, receiving),
            _moved(self.mesh_axes, rows, slots.fill_weights(operands.weights), sending, receiving),
            run_sizes[me],
            operands.kernels,
        )
        return slots.combine(_moved(self.mesh_axes, rows[::-1], outputs, receiving, sending))


def _starts(sizes: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(sizes, axis) - sizes


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _moved(mesh_axes: tuple[str, ...], rows: tuple[int, int], x: jax.Array, source: _Slices, target: _Slices) -> Any:
    """Moves slices from a buffer of `rows[0]` to one of `rows[1]`, which is zero elsewhere."""
    # The collective writes in place. Tied to its operand, the zeros are not shared with another call and then copied.
    x, zero = lax.optimization_barrier((x, jnp.zeros((), x.dtype)))
    zeros = jnp.broadcast_to(zero, (rows[1], x.shape[1]))
    return lax.ragged_all_to_all(
        x, zeros, source.own_starts, source.sizes, source.starts_at_peers, target.sizes, axis_name=mesh_axes
    )


def _moved_forward(mesh_axes: tuple[str, ...], rows: tuple[int, int], x: jax.Array, *ends: _Slices) -> Any:
    return _moved(mesh_axes, rows, x, *ends), ends


def _moved_backward(mesh_axes: tuple[str, ...], rows: tuple[int, int], ends: Any, grad: jax.Array) -> Any:
    """The gradient goes the way back. JAX's own rule would first ask the peers for the offsets, which are known."""
    return _moved(mesh_axes, rows[::-1], grad, *ends[::-1]), None, None


_moved.defvjp(_moved_forward, _moved_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _further_rounds(
    exchange: Exchange, rounds: jax.Array, experts: jax.Array, routing: Any, operands: Operands
) -> tuple[Operands, jax.Array]:
    """Returns the operands for round 0, and the sum of the others.

    Autodiff cannot reverse a loop of unknown length, so the backward pass repeats each round. It adds their gradients
    to those of round 0, which is why the operands pass through here: without further rounds, nothing is added at all.
    """

    def add(index: jax.Array, y: jax.Array) -> jax.Array:
        return y + exchange.round(index, experts, routing, operands)

    with jax.named_scope(FURTHER_ROUNDS):
        return operands, lax.fori_loop(1, rounds, add, jnp.zeros_like(operands.rows))


def _further_forward(exchange: Exchange, *inputs: Any) -> tuple[Any, Any]:
    return _further_rounds(exchange, *inputs), inputs


def _further_backward(exchange: Exchange, saved: Any, grads: Any) -> tuple[None, None, None, Operands]:
    rounds, experts, routing, operands = saved
    of_round_0, grad = grads

    def add(index: jax.Array, totals: Operands) -> Operands:
        _, pull_back = jax.vjp(functools.partial(exchange.round, index, experts, routing), operands)
        return jax.tree.map(jnp.add, totals, pull_back(grad)[0])

    with jax.named_scope(FURTHER_ROUNDS):
        return None, None, None, lax.fori_loop(1, rounds, add, of_round_0)


_further_rounds.defvjp(_further_forward, _further_backward)
