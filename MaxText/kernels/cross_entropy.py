"""The output head fused with cross-entropy, a chunk of tokens at a time, so that the logits never exist whole.

For one token with logits z, target t and weight w, let L = logsumexp(z) and p = exp(z - L). Then

    objective = w * (L - z[t] + z_loss * L^2),
    d objective / dz = w * (p * (1 + 2 * z_loss * L) - one_hot(t)).

That gradient needs nothing from later in the program. So the forward pass multiplies it out to the gradients of the
hidden states and the kernel while a chunk's logits are at hand, and the backward pass only scales those.
A teacher's soft targets (`soft_targets.py`) join in the same chunks.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.attention.options import MASKED, soft_cap
from MaxText.kernels.matmul import Matmul
from MaxText.kernels.soft_targets import SoftTargets, Taught
from MaxText.parallel.layout import Layout, partition

# Logits in one chunk on one device.
CHUNK_LOGITS = {"cpu": 2**24, "gpu": 2**28, "tpu": 2**25}
_LEAST_CHUNKS_TO_SKIP = 8  # Only whole chunks are skipped, so they must be small.
SCORED_CHUNKS = "scored_chunks"  # The scope of the loop that skips, whose length depends on the batch.


class LossSums(NamedTuple):
    """Sums over the tokens, each times its weight."""

    objective: jax.Array  # With the z-loss. Gradients flow through this one alone.
    cross_entropy: jax.Array


class _Scores(NamedTuple):
    """Each token's parts of the loss."""

    cross_entropy: jax.Array
    logsumexp: jax.Array
    kl: jax.Array | None = None  # From a teacher's predictions.


@dataclasses.dataclass(frozen=True)
class Head:
    """The map to the logits. It takes `hidden` [batch, length, embed] and `kernel` [embed, padded vocabulary]."""

    matmul: Matmul
    layout: Layout
    vocab_size: int  # Columns past this are padding, and get no probability.
    scale: float = 1.0
    soft_cap: float = 0.0
    logits_dtype: jnp.dtype = jnp.dtype(jnp.float32)
    chunk_logits: int = 0  # 0: what suits the device.
    skips: bool = False  # Whether tokens without a loss are left out. Sorting them pays only where there are many.

    def logits(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.padded_logits(hidden, kernel)[..., : self.vocab_size]

    def padded_logits(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        logits = soft_cap(self.matmul.by_head_kernel(hidden, kernel) * self.scale, self.soft_cap)
        return logits.astype(self.logits_dtype).astype(jnp.float32)

    def loss(
        self, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array, z_loss: float = 0.0
    ) -> LossSums:
        """`targets` and `weights` are [batch, length]."""
        objective, (cross_entropy, _) = _loss(self, z_loss, None, hidden, kernel, targets, weights, None)
        return LossSums(objective, lax.stop_gradient(cross_entropy))

    def loss_with_teacher(
        self,
        hidden: jax.Array,
        kernel: jax.Array,
        targets: jax.Array,
        weights: jax.Array,
        z_loss: float,
        soft: SoftTargets,
        taught: Taught,
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the sums of the objective, the cross-entropy and the KL. Gradients flow through the first alone."""
        objective, (cross_entropy, kl) = _loss(
            self, z_loss, soft, hidden, kernel, targets, weights, lax.stop_gradient(taught)
        )
        return objective, lax.stop_gradient(cross_entropy), lax.stop_gradient(kl)

    def token_losses(self, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns each token's cross-entropy times its weight, [batch, length], without a gradient."""
        hidden, kernel = lax.stop_gradient((hidden, kernel))
        return _sweep(self, 0.0, hidden, kernel, targets, weights, with_grads=False)[0].cross_entropy * weights


def _sweep(
    head: Head,
    z_loss: float,
    hidden: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    with_grads: bool,
    is_frozen: bool = False,
    soft: SoftTargets | None = None,
    taught: Taught | None = None,
) -> tuple[_Scores, Any]:
    """Returns each token's scores and, if asked, the gradients of hidden and kernel."""
    layout = head.layout
    names = ("activation_embed_and_logits_batch", "activation_length", "activation_vocab")
    batch, length, vocab = layout.assign(names, (*targets.shape, kernel.shape[1]))
    # The kernel's gradient is summed over the tokens' axes, and leaves split as the kernel is stored.
    stored = layout.assign(("embed", "vocab"), kernel.shape)[0]
    scattered = tuple(axis for axis in stored if axis in batch + length)
    summed = tuple(axis for axis in batch + length if axis not in scattered)
    is_padded = kernel.shape[1] > head.vocab_size
    shard = _Shard(head, z_loss, vocab, scattered, summed, kernel.dtype, is_padded, with_grads, is_frozen, soft)

    by_token = partition(batch, length)
    by_column = partition(scattered, vocab)
    inputs = (by_token, by_column, by_token, by_token, by_token, partition((), vocab))
    run = layout.per_device(shard.sweep, inputs, (by_token, (by_token, by_column) if with_grads else None))
    return run(hidden, kernel.astype(head.matmul.dtype), targets, weights, *(taught or (None, None)))


@dataclasses.dataclass(frozen=True)
class _Shard:
    """The work of one device, which has some of the tokens and some of the vocabulary."""

    head: Head
    z_loss: float
    vocab_axes: tuple[str, ...]  # The mesh axes that split the vocabulary.
    scattered_axes: tuple[str, ...]  # Those that split both the tokens and the stored kernel.
    summed_axes: tuple[str, ...]  # Those that split only the tokens.
    kernel_dtype: jnp.dtype
    is_padded: bool
    with_grads: bool
    is_frozen: bool  # Nothing reads the kernel's gradient, so the compiler is free to drop it.
    soft: SoftTargets | None

    def sweep(
        self,
        hidden: jax.Array,
        kernel: jax.Array,
        targets: jax.Array,
        weights: jax.Array,
        taught: Any,
        teachers_kernel: Any,
    ) -> Any:
        """As `_sweep`. The last two are the fields of `Taught`."""
        head = self.head
        platform = head.layout.platform
        if self.scattered_axes:
            kernel = lax.all_gather(kernel, self.scattered_axes, axis=0, tiled=True)
        # A CPU would transpose the kernel anew for every chunk.
        kernel_t = head.matmul.transposed(kernel) if platform == "cpu" else None
        width = kernel.shape[1]
        columns = jnp.arange(width) + (lax.axis_index(self.vocab_axes) * width if self.vocab_axes else 0)
        # A TPU has little memory to spare, and adds the devices' gradients in the compute type anyway.
        sum_dtype = head.matmul.dtype if platform == "tpu" else jnp.float32
        start = jnp.zeros(kernel.shape, sum_dtype) if self.with_grads else None

        size = _chunk_size(targets.size, width, head.chunk_logits or CHUNK_LOGITS[platform])
        score = functools.partial(self._chunk, kernel, kernel_t, teachers_kernel, columns)
        tokens = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (hidden, targets, weights, taught))
        if head.skips:
            size = min(size, _chunk_size(targets.size, _LEAST_CHUNKS_TO_SKIP, targets.size))
            kernel_grad, outputs = self._over_tokens_with_a_loss(score, start, tokens, size)
        else:
            kernel_grad, outputs = lax.scan(score, start, _into_chunks(size, tokens))
            outputs = _from_chunks(targets.size, outputs)
        scores, hidden_grad = jax.tree.map(lambda x: x.reshape(*targets.shape, *x.shape[1:]), outputs)
        return scores, self._across_devices(hidden_grad, kernel_grad) if self.with_grads else None

    def _over_tokens_with_a_loss(self, score: Callable[..., Any], start: Any, tokens: Any, size: int) -> Any:
        """Sorts those tokens to the front, and scores only the chunks that hold any. The other results are zero."""
        has_loss = tokens[2] != 0
        order = jnp.argsort(~has_loss, stable=True)
        chunks = _into_chunks(size, jax.tree.map(lambda x: jnp.asarray(x)[order], tokens))
        count = -(-has_loss.sum() // size)
        if self.vocab_axes and (token_axes := self.scattered_axes + self.summed_axes):
            count = lax.pmax(count, token_axes)  # Every device must take part in each chunk's collectives.

        def step(index: jax.Array, carry: Any) -> Any:
            kernel_grad, outputs = carry
            kernel_grad, own = score(kernel_grad, jax.tree.map(lambda x: x[index], chunks))
            return kernel_grad, jax.tree.map(lambda all_, x: all_.at[index].set(x), outputs, own)

        no_loss = jnp.zeros(chunks[2].shape, jnp.float32)
        no_scores = _Scores(no_loss, no_loss, no_loss if self.soft else None)
        zeros = no_scores, jnp.zeros_like(chunks[0]) if self.with_grads else None
        with jax.named_scope(SCORED_CHUNKS):
            kernel_grad, outputs = lax.fori_loop(0, count, step, (start, zeros))
        places = jnp.argsort(order)
        return kernel_grad, jax.tree.map(lambda x: x[places], _from_chunks(len(order), outputs))

    def _chunk(
        self,
        kernel: jax.Array,
        kernel_t: jax.Array | None,
        teachers_kernel: Any,
        columns: jax.Array,
        kernel_grad: Any,
        chunk: Any,
    ) -> tuple[Any, Any]:
        """Scores one chunk of tokens and, if asked, adds its share to the kernel's gradient."""
        hidden, targets, weights, taught = chunk
        head = self.head
        matmul = head.matmul
        capped = head.padded_logits(hidden, kernel)
        logits = jnp.where(columns < head.vocab_size, capped, MASKED) if self.is_padded else capped
        logsumexp, target_logits = self._logsumexp_and_target(logits, targets - columns[0])
        scores = _Scores(logsumexp - target_logits, logsumexp)
        soft = self.soft
        if soft:
            kl, excess = soft.compare(
                capped, columns, head.vocab_size, Taught(taught, teachers_kernel), self._across_vocab
            )
            scores = scores._replace(kl=kl)
        if not self.with_grads:
            return None, (scores, None)

        probs = jnp.exp(logits - logsumexp[:, None])
        is_target = columns == targets[:, None]
        grad = probs * (1 + 2 * self.z_loss * logsumexp)[:, None] - is_target
        if soft:
            grad += soft.alpha * (soft.temperature * excess - (probs - is_target))
        grad *= (weights * head.scale)[:, None]
        if head.soft_cap:
            grad *= 1 - jnp.square(capped / head.soft_cap)
        grad = grad.astype(matmul.dtype)
        own_share = matmul.wide("dt,tv->dv", matmul.transposed(hidden), grad)
        kernel_grad = (kernel_grad + own_share).astype(kernel_grad.dtype)
        if kernel_t is None:
            hidden_grad = matmul.wide("tv,dv->td", grad, kernel).astype(hidden.dtype)
        else:
            hidden_grad = matmul.wide("tv,vd->td", grad, kernel_t).astype(hidden.dtype)
        return kernel_grad, (scores, hidden_grad)

    def _logsumexp_and_target(self, logits: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Reduces over the whole vocabulary. `targets` count from this device's first column, and may lie elsewhere."""
        width = logits.shape[1]
        picked = jnp.take_along_axis(logits, jnp.clip(targets, 0, width - 1)[:, None], axis=1)[:, 0]
        largest = self._across_vocab(lax.pmax, logits.max(-1))
        own_total = jnp.exp(logits - largest[:, None]).sum(-1)
        own_target = jnp.where((targets >= 0) & (targets < width), picked, 0)
        total, target_logits = self._across_vocab(lax.psum, jnp.stack([own_total, own_target]))
        return largest + jnp.log(total), target_logits

    def _across_devices(self, hidden_grad: jax.Array, kernel_grad: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.scattered_axes:
            kernel_grad = lax.psum_scatter(kernel_grad, self.scattered_axes, scatter_dimension=0, tiled=True)
        if self.summed_axes:
            kernel_grad = lax.psum(kernel_grad, self.summed_axes)
        grads = self._across_vocab(lax.psum, hidden_grad), kernel_grad.astype(self.kernel_dtype)
        # Left free, the compiler puts the scatter last, and holds the whole gradient through the backward pass.
        return lax.optimization_barrier(grads) if self.scattered_axes and not self.is_frozen else grads

    def _across_vocab(self, reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return reduce(x, self.vocab_axes) if self.vocab_axes else x


def _chunk_size(tokens: int, width: int, most_logits: int) -> int:
    """Returns the tokens in each of the fewest even chunks, rounded up to the matrix unit's 128."""
    chunks = min(-(-tokens * width // most_logits), tokens)
    size = -(-tokens // chunks)
    return min(size + -size % 128, tokens) if size > 128 else size


def _into_chunks(size: int, arrays: Any) -> Any:
    """Takes each array [tokens, ...] to [chunks, size, ...], padded with zeros."""

    def cut(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, -len(x) % size)] + [(0, 0)] * (x.ndim - 1)).reshape(-1, size, *x.shape[1:])

    return jax.tree.map(cut, arrays)


def _from_chunks(tokens: int, arrays: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:tokens], arrays)


def _sums(z_loss: float, soft: SoftTargets | None, scores: _Scores, weights: jax.Array) -> tuple[jax.Array, Any]:
    """Returns the objective, and the pair of the cross-entropy and the KL."""
    main = cross_entropy = jnp.sum(scores.cross_entropy * weights)
    kl = None
    if soft and scores.kl is not None:
        kl = jnp.sum(scores.kl * weights)
        main = (1 - soft.alpha) * cross_entropy + soft.alpha * soft.temperature**2 * kl
    return main + z_loss * jnp.sum(jnp.square(scores.logsumexp) * weights), (cross_entropy, kl)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _loss(
    head: Head,
    z_loss: float,
    soft: SoftTargets | None,
    hidden: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    taught: Taught | None,
) -> tuple[jax.Array, Any]:
    scores, _ = _sweep(head, z_loss, hidden, kernel, targets, weights, with_grads=False, soft=soft, taught=taught)
    return _sums(z_loss, soft, scores, weights)


def _forward(head: Head, z_loss: float, soft: SoftTargets | None, *primals: Any) -> tuple[tuple[jax.Array, Any], Any]:
    hidden, kernel, targets, weights, taught = jax.tree.map(lambda primal: primal.value, primals)
    is_frozen = not primals[1].perturbed
    scores, grads = _sweep(head, z_loss, hidden, kernel, targets, weights, True, is_frozen, soft, taught)
    return _sums(z_loss, soft, scores, weights), grads


def _backward(
    head: Head, z_loss: float, soft: SoftTargets | None, grads: Any, upstream: tuple[Any, Any]
) -> tuple[Any, ...]:
    if isinstance(upstream[0], jax.custom_derivatives.SymbolicZero):
        return None, None, None, None, None
    hidden_grad, kernel_grad = ((grad * upstream[0]).astype(grad.dtype) for grad in grads)
    return hidden_grad, kernel_grad, None, None, None


_loss.defvjp(_forward, _backward, symbolic_zeros=True)
