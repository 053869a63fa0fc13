"""A teacher's predictions as targets of the fused head, a chunk of tokens at a time.

With p and q the teacher's and the student's probabilities at temperature T, a token's soft loss is T^2 KL(p || q), and
its gradient for the student's logits is T (q - p). Where only the teacher's likeliest tokens are known, all others
count as one. The gradient is then the same, with their mass shared out among them as the student shares it.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from MaxText.kernels.attention.options import MASKED

Across = Callable[
    [Callable[..., jax.Array], jax.Array], jax.Array
]  # Reduces over the devices that split the vocabulary.


class TopK(NamedTuple):
    """A teacher's likeliest tokens at the temperature."""

    ids: jax.Array  # int32 [..., k]
    log_probs: jax.Array  # float32 [..., k]
    rest: jax.Array  # float32 [...]: the probability of all other tokens together.


class Taught(NamedTuple):
    """What the teacher gives the head: its hidden states and its kernel, or else a `TopK` alone."""

    by_token: jax.Array | TopK
    kernel: jax.Array | None = None  # [the teacher's embed, the student's padded vocabulary]


@dataclasses.dataclass(frozen=True)
class SoftTargets:
    """How a teacher's predictions enter the loss."""

    alpha: float  # The soft loss's share. Cross-entropy has the rest.
    temperature: float
    teacher_logits: Callable[[jax.Array, jax.Array], jax.Array] | None = None  # From its hidden states and kernel.
    teacher_vocab_size: int = 0

    def compare(
        self, logits: jax.Array, columns: jax.Array, vocab_size: int, taught: Taught, across: Across
    ) -> tuple[jax.Array, jax.Array]:
        """Takes the student's logits [tokens, columns]. Returns the KL [tokens], and q - p [tokens, columns]."""
        log_q = log_probs(logits, self.temperature, columns < vocab_size, across)
        if isinstance(taught.by_token, TopK):
            return _against_top_k(log_q, columns, taught.by_token, across)
        assert self.teacher_logits is not None and taught.kernel is not None
        is_known = columns < min(vocab_size, self.teacher_vocab_size)
        log_p = log_probs(self.teacher_logits(taught.by_token, taught.kernel), self.temperature, is_known, across)
        p = jnp.exp(log_p)
        return across(lax.psum, (p * (log_p - log_q)).sum(-1)), jnp.exp(log_q) - p


def log_probs(logits: jax.Array, temperature: float, is_token: jax.Array, across: Across = lambda _, x: x) -> jax.Array:
    """Returns the log-softmax at a temperature, over the columns that are tokens."""
    scaled = jnp.where(is_token, logits / temperature, MASKED)
    return scaled - _logsumexp(scaled, across)[..., None]


def top_k(log_p: jax.Array, k: int) -> TopK:
    """Takes log-probabilities [tokens, vocabulary]. The rest is added up, since one minus the top would round to 0."""
    values, ids = lax.top_k(log_p, k)
    others = jnp.put_along_axis(jnp.exp(log_p), ids, 0, axis=-1, inplace=False)
    return TopK(ids, values, others.sum(-1))


def _against_top_k(log_q: jax.Array, columns: jax.Array, top: TopK, across: Across) -> tuple[jax.Array, jax.Array]:
    tokens, width = log_q.shape
    own = top.ids - columns[0]
    own = jnp.where(own >= 0, own, width)  # An id of another device's columns is out of range, and is dropped.
    unknown = jnp.full_like(log_q, jnp.inf)
    log_p = unknown.at[jnp.arange(tokens)[:, None], own].set(top.log_probs, mode="drop")
    is_top = log_p < jnp.inf

    log_q_of_rest = jnp.where(is_top, MASKED, log_q)
    log_rest = _logsumexp(log_q_of_rest, across)
    p = jnp.where(is_top, jnp.exp(log_p), top.rest[:, None] * jnp.exp(log_q_of_rest - log_rest[:, None]))
    of_top = across(lax.psum, jnp.where(is_top, p * (log_p - log_q), 0).sum(-1))
    of_rest = jnp.where(top.rest > 0, top.rest * (jnp.log(top.rest) - log_rest), 0)
    return of_top + of_rest, jnp.exp(log_q) - p


def _logsumexp(logits: jax.Array, across: Across) -> jax.Array:
    largest = across(lax.pmax, logits.max(-1))
    return largest + jnp.log(across(lax.psum, jnp.exp(logits - largest[..., None]).sum(-1)))
