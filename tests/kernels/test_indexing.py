"""The indexer's choice and loss, the largest logits, and attention over chosen keys, against plain formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.kernels.attention import AttentionKernel, indexing, scores
from MaxText.kernels.attention.options import AttentionOptions, Span
from MaxText.kernels.matmul import Matmul
from MaxText.parallel.mesh import build_layout
from tests import kit

MATMUL = Matmul(jnp.dtype("float32"), "highest", "cpu")
EXHAUSTIVE = pytest.mark.exhaustive


def kernel_of(devices=1, **keys):
    config = kit.config(**keys)
    return AttentionKernel(config.attention, build_layout(config.mesh, jax.devices()[:devices]))


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def documents(length, window):
    """Returns two rows of segments, and what each query sees."""
    segments = np.stack([np.ones(length, np.int32), 1 + (np.arange(length) >= length // 3)])
    distance = np.arange(length)[:, None] - np.arange(length)
    is_near = (distance >= 0) & (distance < (window or length))
    return segments, is_near & (segments[:, :, None] == segments[:, None])


def plain_index_scores(index):
    products = jnp.einsum("bqhd,bsd->bqhs", index.query, index.key[:, :, 0])
    return jnp.einsum("bqh,bqhs->bqs", index.weights, jnp.maximum(products, 0))


def plain_choice(values, visible, count):
    order = np.argsort(np.where(visible, -np.asarray(values), np.inf), axis=-1, kind="stable")
    return visible & (np.argsort(order, axis=-1) < count)


def plain_logits(query, key):
    return jnp.einsum("bqhd,bshd->bhqs", query, jnp.repeat(key, query.shape[2] // key.shape[2], axis=2))


def plain_weights(logits, reads, sinks):
    weights = jnp.where(reads[:, None], jnp.exp(logits), 0)
    return weights / (weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None]))


@pytest.mark.parametrize("window", [13, pytest.param(0, marks=EXHAUSTIVE)])
def test_the_choice_its_loss_and_the_largest_logits_follow_the_formulas(window, monkeypatch):
    monkeypatch.setattr(scores, "_SHORTEST_BAND", 20)
    monkeypatch.setitem(scores._SCORES_AT_ONCE, "cpu", 2000)
    layout = kernel_of().layout
    length = 45
    segments, visible = documents(length, window)
    # With two heads, a quarter of the index scores tie at 0.
    index = indexing.Index(normal(0, 2, length, 2, 5), normal(1, 2, length, 2), normal(2, 2, length, 1, 5))
    query, key = normal(3, 2, length, 4, 3), normal(4, 2, length, 2, 3)
    sinks = normal(5, 4) if window else None
    options = AttentionOptions(MATMUL, window, soft_cap=2.0)
    chosen = plain_choice(plain_index_scores(index), visible, 6)

    is_token = segments + np.arange(length) < 40

    def ours(index):
        span = Span.of_rows(segments, window)
        packed = indexing.choose(index, span, 6, options, layout)
        target = indexing.Target(query, key, sinks, packed, is_token)
        loss, gradient = indexing.divergence(index, target, span, options, layout)
        return (
            loss,
            (scores.unpack(packed, length), scores.largest(query, key, span, packed, options, layout)),
        ), gradient

    def plain(index):
        logits = plain_logits(query, key)
        target = plain_weights(2 * jnp.tanh(logits / 2), chosen, sinks).sum(1)
        target /= target.sum(-1, keepdims=True)
        log_probs = jax.nn.log_softmax(jnp.where(chosen, plain_index_scores(index), -1e9))
        loss = (is_token[..., None] * target * (jnp.log(target + 1e-30) - log_probs)).sum()
        return loss, (chosen, jnp.where(chosen[:, None], logits, -jnp.inf).max(-1).swapaxes(1, 2))

    kit.assert_close(jax.jit(ours)(index), jax.jit(jax.value_and_grad(plain, has_aux=True))(index))


@pytest.mark.parametrize(
    "keys",
    [
        {"attention": "blockwise"},
        pytest.param({"attention": "dot_product"}, marks=EXHAUSTIVE),
        pytest.param({"attention": "splash"}, marks=EXHAUSTIVE),
        pytest.param({"attention": "splash", "ici_sequence_parallelism": 2}, marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_a_kernel_reads_only_the_chosen_keys(keys):
    kernel = kernel_of(keys.get("ici_sequence_parallelism", 1), **keys)
    length = 151
    segments, visible = documents(length, 0)
    chosen = plain_choice(normal(0, *visible.shape), visible, 5)
    operands = normal(1, 2, length, 4, 8) / 2, normal(2, 2, length, 2, 8), normal(3, 2, length, 2, 6), normal(4, 4)

    def ours(query, key, value, sinks):
        return kernel(query, key, value, segments, AttentionOptions(MATMUL), None, sinks, chosen)

    def plain(query, key, value, sinks):
        weights = plain_weights(plain_logits(query, key), chosen, sinks)
        return jnp.einsum("bhqs,bshd->bqhd", weights, jnp.repeat(value, 2, axis=2))

    def with_gradients(function):
        output, backward = jax.vjp(function, *operands)
        return output, backward(normal(5, *output.shape))

    kit.assert_close(*(jax.jit(with_gradients, static_argnums=0)(each) for each in (ours, plain)))
