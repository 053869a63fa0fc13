"""The trial of attention: one device's share of one layer."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from MaxText.kernels.attention import AttentionKernel, AttentionProblem, ring
from MaxText.kernels.attention.fused import Operands
from MaxText.kernels.attention.options import MASKED, soft_cap
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.race.trial import Trial, normal, random_documents, with_gradients

_LENGTH_MULTIPLE = {"cpu": 2, "gpu": 256, "tpu": 128}  # What every candidate of the platform takes.
_DOCUMENTS_IN_A_ROW = 4
_QUERIES_AT_ONCE = 1024  # In the reference.


class _Alone(SequenceSplit):
    """Lets one device play rank 1 of a split row. The other ranks have the same keys and values as itself."""

    @property
    def rank(self) -> jax.Array:
        return jnp.int32(1)

    def whole(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([x] * self.devices, axis=1)

    def deal(self, x: jax.Array, back: bool = False) -> jax.Array:
        return x

    def early_first(self, x: jax.Array) -> jax.Array:
        return x

    def pass_on(self, arrays: Any) -> Any:
        return arrays


class AttentionTrial(Trial):
    """Its operands are those of the kernel, the sinks, and the gradient of the output."""

    def __init__(self, kernel: AttentionKernel, problem: AttentionProblem) -> None:
        super().__init__(kernel.layout.device)
        self.kernel = kernel
        self.problem = problem
        batch, length = problem.operands[0].shape[:2]
        self.length = length + -length % _LENGTH_MULTIPLE[kernel.layout.platform]
        split = problem.split
        # Every step of a ring is like its first, so two ranks show them all.
        self.split = split and _Alone((), 2 if split.strategy == "ring" else split.devices, split.strategy)
        row = self.length * (self.split.devices if self.split else 1)
        self.segments = random_documents(batch, row, max(row // _DOCUMENTS_IN_A_ROW, 1))

    def make_operands(self) -> Any:
        query, key, value = ((x.shape[0], self.length, *x.shape[2:]) for x in self.problem.operands)
        dtype = self.problem.operands[0].dtype
        # Scores with a deviation of 2 pick out few keys, so that a wrong one shows. A soft cap bends them too.
        scale = 2 / math.sqrt(query[-1])
        operands = Operands(normal(0, query, dtype, scale), normal(1, key, dtype), normal(2, value, dtype))
        sinks = 4 + normal(3, query[2:3], jnp.float32) if self.problem.sinks else None
        return operands, sinks, normal(4, (*query[:3], value[-1]), dtype)

    def candidate(self, name: str, operands: Any) -> Any:
        segments = jnp.asarray(self.segments) if self.problem.packed else None
        options = dataclasses.replace(self.problem.options, dropout_rate=0.0)

        chosen = None
        if self.problem.sparse:
            positions = jnp.asarray(self._row()[0])
            chosen = jax.vmap(self._visible, (0, None))(jnp.asarray(self.segments * self.problem.packed), positions)

        def attend(own: Operands, sinks: jax.Array | None) -> jax.Array:
            return self.kernel.on_a_device(name, options, self.split, (), own, segments, None, sinks, chosen)

        return with_gradients(attend, operands[:2], operands[2])

    def reference(self, operands: Any) -> Any:
        wide = jax.tree.map(lambda x: x.astype(jnp.float32), operands)
        return with_gradients(self._plain_attention, wide[:2], wide[2])

    def _row(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns where in the row this device's queries stand, and which of its keys stands at each position."""
        own = np.arange(self.length)
        if not self.split:
            return own, own
        if self.split.strategy != "ring":
            return self.split.query_order(self.segments.shape[1])[1], np.tile(own, self.split.devices)
        if not ring.passes_keys_round(self.length, self.problem.options.window):
            return self.length + own, np.tile(own, 2)
        early, late = np.split(own, 2)
        return len(early) + own, np.concatenate([early, early, late, late])

    def _visible(self, documents: jax.Array, at: jax.Array) -> jax.Array:
        """Returns which keys of a row the queries at these positions read. Sparse attention leaves out a third."""
        index = jnp.arange(len(documents))
        visible = self.problem.options.visible(at, index) & (documents[at][:, None] == documents)
        return visible & ((at[:, None] - index) % 3 != 1) if self.problem.sparse else visible

    def _plain_attention(self, operands: Operands, sinks: jax.Array | None) -> jax.Array:
        """Takes one head of one row and a stretch of queries at a time, since all scores together would not fit."""
        options = self.problem.options
        positions, key_order = self._row()
        batch, length, heads, _ = operands.query.shape
        size = math.gcd(length, _QUERIES_AT_ONCE)
        segments = jnp.asarray(self.segments * self.problem.packed)
        all_sinks = jnp.full(heads, MASKED) if sinks is None else sinks

        @jax.checkpoint
        def one_head(head: tuple[jax.Array, ...]) -> jax.Array:
            queries, keys, values, documents, sink = head

            @jax.checkpoint
            def one_stretch(stretch: tuple[jax.Array, jax.Array]) -> jax.Array:
                query, at = stretch
                visible = self._visible(documents, at)
                scores = soft_cap(jnp.dot(query, keys.T, precision="highest"), options.soft_cap)
                scores = jnp.column_stack([jnp.where(visible, scores, MASKED), jnp.full(size, sink)])
                return jnp.dot(jax.nn.softmax(scores)[:, :-1], values, precision="highest")

            return lax.map(one_stretch, (queries.reshape(-1, size, queries.shape[-1]), positions.reshape(-1, size)))

        def by_head(x: jax.Array) -> jax.Array:
            x = jnp.repeat(x, heads // x.shape[2], axis=2).swapaxes(1, 2)
            return x.reshape(batch * heads, *x.shape[2:])

        arrays = map(by_head, (operands.query, operands.key[:, key_order], operands.value[:, key_order]))
        output = lax.map(one_head, (*arrays, jnp.repeat(segments, heads, axis=0), jnp.tile(all_sinks, batch)))
        return output.reshape(batch, heads, length, -1).swapaxes(1, 2)
