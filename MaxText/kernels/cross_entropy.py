"""The output head fused with cross-entropy, a chunk of rows at a time, so that the logits never exist whole."""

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
_CHUNK_LOGITS = {"cpu": 2**24, "gpu": 2**28, "tpu": 2**25}


class LossSums(NamedTuple):
    objective: jax.Array  # With the z-loss. Gradients flow through this one alone.
    cross_entropy: jax.Array


@dataclasses.dataclass(frozen=True)
class Head:
    """Takes `hidden` [batch, length, embed] and `kernel` [embed, padded vocabulary]."""

    matmul: Matmul
    layout: Layout
    vocab_size: int  # Columns past this are padding, and get no probability.
    scale: float = 1.0
    soft_cap: float = 0.0
    logits_dtype: jnp.dtype = jnp.dtype(jnp.float32)
    chunk_logits: int = 0  # 0: what suits the device.

    def logits(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return self._logits(hidden, kernel)[..., : self.vocab_size]

    def loss(
        self, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array, z_loss: float = 0.0
    ) -> LossSums:
        """Sums over the tokens, each times its weight."""
        objective, cross_entropy = _loss(self, z_loss, hidden, kernel, targets, weights)
        return LossSums(objective, lax.stop_gradient(cross_entropy))

    def token_losses(self, hidden: jax.Array, kernel: jax.Array, targets: jax.Array) -> jax.Array:
        """Cross-entropy [batch, length], without a gradient."""
        hidden, kernel = lax.stop_gradient((hidden, kernel))
        return _sweep(self, 0.0, hidden, kernel, targets, None)[0]

    def _logits(self, hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        logits = soft_cap(self.matmul.wide("...d,dv->...v", hidden, kernel) * self.scale, self.soft_cap)
        return logits.astype(self.logits_dtype).astype(jnp.float32)


def _sweep(
    head: Head, z_loss: float, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array | None
) -> tuple[jax.Array, jax.Array, Any]:
    """Each token's loss and log-partition and, given weights, the gradients of hidden and kernel."""
    layout, matmul = head.layout, head.matmul
    names = ("activation_embed_and_logits_batch", "activation_length", "activation_vocab")
    batch, length, vocab = layout.assign(names, (*targets.shape, kernel.shape[1]))
    # The kernel's gradient is summed over the tokens' axes, and leaves split as the kernel is stored.
    stored = layout.assign(("embed", "vocab"), kernel.shape)[0]
    scattered = tuple(axis for axis in stored if axis in batch + length)
    summed = tuple(axis for axis in batch + length if axis not in scattered)
    padded, kernel_dtype = kernel.shape[1] > head.vocab_size, kernel.dtype
    # A TPU has little memory to spare, and adds the devices' gradients in the compute type anyway.
    sum_dtype = matmul.dtype if layout.platform == "tpu" else jnp.float32

    def across_vocab(reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return reduce(x, vocab) if vocab else x

    def shard(hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array | None) -> Any:
        if scattered:
            kernel = lax.all_gather(kernel, scattered, axis=0, tiled=True)
        # A CPU would transpose the kernel anew for every chunk.
        on_cpu = layout.platform == "cpu"
        back, back_kernel = ("tv,vd->td", matmul.transposed(kernel)) if on_cpu else ("tv,dv->td", kernel)
        width, tokens = kernel.shape[1], targets.size
        columns = jnp.arange(width) + (lax.axis_index(vocab) * width if vocab else 0)
        chunks = min(-(-tokens * width // (head.chunk_logits or _CHUNK_LOGITS[layout.platform])), tokens)
        rows = -(-tokens // chunks)
        rows = min(rows + -rows % 128, tokens) if rows > 128 else rows

        def cut(x: jax.Array) -> jax.Array:
            flat = x.reshape(tokens, *x.shape[2:])
            return jnp.pad(flat, [(0, -tokens % rows)] + [(0, 0)] * (flat.ndim - 1)).reshape(-1, rows, *x.shape[2:])

        def join(x: jax.Array) -> jax.Array:
            return x.reshape(-1, *x.shape[2:])[:tokens].reshape(*targets.shape, *x.shape[2:])

        def chunk(kernel_grad: Any, inputs: Any) -> Any:
            hidden, targets, weights = inputs
            capped = head._logits(hidden, kernel)
            logits = jnp.where(columns < head.vocab_size, capped, MASKED) if padded else capped
            local = targets - columns[0]
            picked = jnp.take_along_axis(logits, jnp.clip(local, 0, width - 1)[:, None], axis=1)[:, 0]
            running_max = across_vocab(lax.pmax, logits.max(-1))
            sums = jnp.exp(logits - running_max[:, None]).sum(-1), jnp.where((local >= 0) & (local < width), picked, 0)
            total, picked = across_vocab(lax.psum, jnp.stack(sums))
            logsumexp = running_max + jnp.log(total)
            if weights is None:
                return None, (logsumexp - picked, logsumexp, None)
            probs = jnp.exp(logits - logsumexp[:, None]) * (1 + 2 * z_loss * logsumexp)[:, None]
            grad = (probs - (columns == targets[:, None])) * (weights * head.scale)[:, None]
            if head.soft_cap:
                grad *= 1 - jnp.square(capped / head.soft_cap)
            grad = grad.astype(matmul.dtype)
            kernel_grad = (kernel_grad + matmul.wide("dt,tv->dv", matmul.transposed(hidden), grad)).astype(sum_dtype)
            hidden_grad = matmul.wide(back, grad, back_kernel).astype(hidden.dtype)
            return kernel_grad, (logsumexp - picked, logsumexp, hidden_grad)

        start = None if weights is None else jnp.zeros(kernel.shape, sum_dtype)
        kernel_grad, outputs = lax.scan(chunk, start, jax.tree.map(cut, (hidden, targets, weights)))
        losses, logsumexps, hidden_grad = jax.tree.map(join, outputs)
        if kernel_grad is None:
            return losses, logsumexps, None
        if scattered:
            kernel_grad = lax.psum_scatter(kernel_grad, scattered, scatter_dimension=0, tiled=True)
        if summed:
            kernel_grad = lax.psum(kernel_grad, summed)
        grads = across_vocab(lax.psum, hidden_grad), kernel_grad.astype(kernel_dtype)
        # Left free, the compiler puts the scatter last, and holds the whole gradient through the backward pass.
        return losses, logsumexps, lax.optimization_barrier(grads) if scattered else grads

    by_token, by_column = partition(batch, length), partition(scattered, vocab)
    outputs = (by_token, by_token, None if weights is None else (by_token, by_column))
    return layout.per_device(shard, (by_token, by_column, by_token, by_token), outputs)(
        hidden, kernel.astype(matmul.dtype), targets, weights
    )


def _sums(z_loss: float, losses: jax.Array, logsumexps: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    cross_entropy = jnp.sum(losses * weights)
    return cross_entropy + z_loss * jnp.sum(jnp.square(logsumexps) * weights), cross_entropy


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _loss(
    head: Head, z_loss: float, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    losses, logsumexps, _ = _sweep(head, z_loss, hidden, kernel, targets, None)
    return _sums(z_loss, losses, logsumexps, weights)


def _forward(
    head: Head, z_loss: float, hidden: jax.Array, kernel: jax.Array, targets: jax.Array, weights: jax.Array
) -> tuple[tuple[jax.Array, jax.Array], Any]:
    """Forms the gradients while a chunk's logits are at hand, which saves computing them again."""
    losses, logsumexps, grads = _sweep(head, z_loss, hidden, kernel, targets, weights)
    return _sums(z_loss, losses, logsumexps, weights), grads


def _backward(head: Head, z_loss: float, grads: Any, upstream: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
    return *((grad * upstream[0]).astype(grad.dtype) for grad in grads), None, None


_loss.defvjp(_forward, _backward)
