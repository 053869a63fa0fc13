"""The output head fused with cross-entropy, a chunk of tokens at a time, so that the logits never exist whole.

For one token with logits z, target t and weight w, let L = logsumexp(z) and p = exp(z - L). Then

    objective = w * (L - z[t] + z_loss * L^2),
    d objective / dz = w * (p * (1 + 2 * z_loss * L) - one_hot(t)).

That gradient needs nothing from later in the program. So the forward pass multiplies it out to the gradients of the
hidden states and the kernel while a chunk's logits are at hand, and the backward pass only scales those.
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
from MaxText.parallel.layout import Layout, partition

# Logits in one chunk on one device.
CHUNK_LOGITS = {"cpu": 2**24, "gpu": 2**28, "tpu": 2**25}


class LossSums(NamedTuple):
    """Sums over the tokens, each times its weight."""

    objective: jax.Array  # With the z-loss. Gradients flow through this one alone.
    cross_entropy: jax.Array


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

    def logits(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return self.padded_logits(hidden, kernel)[..., : self.vocab_size]

    def padded_logits(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        logits = soft_cap(self.matmul.by_head_kernel(hidden, kernel) * self.scale, self.soft_cap)
        return logits.astype(self.logits_dtype).astype(jnp.float32)

    def loss(
        self, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array, z_loss: float = 0.0
    ) -> LossSums:
        """`targets` and `weights` are [batch, length]."""
        objective, cross_entropy = _loss(self, z_loss, hidden, kernel, targets, weights)
        return LossSums(objective, lax.stop_gradient(cross_entropy))

    def token_losses(self, hidden: jax.Array, kernel: jax.Array, targets: jax.Array) -> jax.Array:
        """Returns the cross-entropy [batch, length], without a gradient."""
        hidden, kernel = lax.stop_gradient((hidden, kernel))
        return _sweep(self, 0.0, hidden, kernel, targets, None)[0]


def _sweep(
    head: Head,
    z_loss: float,
    hidden: jax.Array,
    kernel: jax.Array,
    targets: jax.Array,
    weights: jax.Array | None,
    is_frozen: bool = False,
) -> tuple[jax.Array, jax.Array, Any]:
    """Returns each token's cross-entropy and logsumexp and, given weights, the gradients of hidden and kernel."""
    layout = head.layout
    names = ("activation_embed_and_logits_batch", "activation_length", "activation_vocab")
    batch, length, vocab = layout.assign(names, (*targets.shape, kernel.shape[1]))
    # The kernel's gradient is summed over the tokens' axes, and leaves split as the kernel is stored.
    stored = layout.assign(("embed", "vocab"), kernel.shape)[0]
    scattered = tuple(axis for axis in stored if axis in batch + length)
    summed = tuple(axis for axis in batch + length if axis not in scattered)
    shard = _Shard(head, z_loss, vocab, scattered, summed, kernel.dtype, kernel.shape[1] > head.vocab_size, is_frozen)

    by_token = partition(batch, length)
    by_column = partition(scattered, vocab)
    outputs = (by_token, by_token, None if weights is None else (by_token, by_column))
    run = layout.per_device(shard.sweep, (by_token, by_column, by_token, by_token), outputs)
    return run(hidden, kernel.astype(head.matmul.dtype), targets, weights)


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
    is_frozen: bool  # Nothing reads the kernel's gradient, so the compiler is free to drop it.

    def sweep(self, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array | None) -> Any:
        """As `_sweep`."""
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
        start = None if weights is None else jnp.zeros(kernel.shape, sum_dtype)

        size = _chunk_size(targets.size, width, head.chunk_logits or CHUNK_LOGITS[platform])
        chunks = jax.tree.map(functools.partial(_into_chunks, size), (hidden, targets, weights))
        kernel_grad, outputs = lax.scan(functools.partial(self._chunk, kernel, kernel_t, columns), start, chunks)
        losses, logsumexp, hidden_grad = jax.tree.map(functools.partial(_from_chunks, targets.shape), outputs)
        return losses, logsumexp, None if kernel_grad is None else self._across_devices(hidden_grad, kernel_grad)

    def _chunk(
        self, kernel: jax.Array, kernel_t: jax.Array | None, columns: jax.Array, kernel_grad: Any, chunk: Any
    ) -> tuple[Any, Any]:
        """Scores one chunk of tokens and, given weights, adds its share to the kernel's gradient."""
        hidden, targets, weights = chunk
        head = self.head
        matmul = head.matmul
        capped = head.padded_logits(hidden, kernel)
        logits = jnp.where(columns < head.vocab_size, capped, MASKED) if self.is_padded else capped
        logsumexp, target_logits = self._logsumexp_and_target(logits, targets - columns[0])
        if weights is None:
            return None, (logsumexp - target_logits, logsumexp, None)

        probs = jnp.exp(logits - logsumexp[:, None]) * (1 + 2 * self.z_loss * logsumexp)[:, None]
        grad = (probs - (columns == targets[:, None])) * (weights * head.scale)[:, None]
        if head.soft_cap:
            grad *= 1 - jnp.square(capped / head.soft_cap)
        grad = grad.astype(matmul.dtype)
        own_share = matmul.wide("dt,tv->dv", matmul.transposed(hidden), grad)
        kernel_grad = (kernel_grad + own_share).astype(kernel_grad.dtype)
        if kernel_t is None:
            hidden_grad = matmul.wide("tv,dv->td", grad, kernel).astype(hidden.dtype)
        else:
            hidden_grad = matmul.wide("tv,vd->td", grad, kernel_t).astype(hidden.dtype)
        return kernel_grad, (logsumexp - target_logits, logsumexp, hidden_grad)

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


def _into_chunks(size: int, x: jax.Array) -> jax.Array:
    """Takes [batch, length, ...] to [chunks, size, ...], padded with zeros."""
    flat = x.reshape(-1, *x.shape[2:])
    return jnp.pad(flat, [(0, -len(flat) % size)] + [(0, 0)] * (flat.ndim - 1)).reshape(-1, size, *x.shape[2:])


def _from_chunks(shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    batch, length = shape
    return x.reshape(-1, *x.shape[2:])[: batch * length].reshape(batch, length, *x.shape[2:])


def _sums(z_loss: float, losses: jax.Array, logsumexp: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    cross_entropy = jnp.sum(losses * weights)
    return cross_entropy + z_loss * jnp.sum(jnp.square(logsumexp) * weights), cross_entropy


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(
    head: Head, z_loss: float, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    losses, logsumexp, _ = _sweep(head, z_loss, hidden, kernel, targets, None)
    return _sums(z_loss, losses, logsumexp, weights)


def _forward(head: Head, z_loss: float, *primals: Any) -> tuple[tuple[jax.Array, jax.Array], Any]:
    hidden, kernel, targets, weights = (primal.value for primal in primals)
    losses, logsumexp, grads = _sweep(head, z_loss, hidden, kernel, targets, weights, not primals[1].perturbed)
    return _sums(z_loss, losses, logsumexp, weights), grads


def _backward(head: Head, z_loss: float, grads: Any, upstream: tuple[Any, Any]) -> tuple[Any, ...]:
    if isinstance(upstream[0], jax.custom_derivatives.SymbolicZero):
        return None, None, None, None
    hidden_grad, kernel_grad = ((grad * upstream[0]).astype(grad.dtype) for grad in grads)
    return hidden_grad, kernel_grad, None, None


_loss.defvjp(_forward, _backward, symbolic_zeros=True)
