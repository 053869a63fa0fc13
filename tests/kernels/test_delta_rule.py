import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.kernels import delta_rule
from MaxText.kernels.matmul import Matmul
from tests import kit

FLOAT32 = Matmul(jnp.dtype(jnp.float32), "default", "cpu")


def operands(length):
    rng = np.random.default_rng(0)
    query, key = rng.normal(size=(2, 2, length, 2, 6))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    value = rng.normal(size=(2, length, 4, 5))
    log_decay = -rng.random((2, length, 4)) * [0.01, 0.3, 2, 20]
    arrays = query, key, value, log_decay, rng.random((2, length, 4))
    return delta_rule.Tokens(*(x.astype(np.float32) for x in arrays)), rng.random((2, length)) < 0.1


def by_formula(tokens, starts):
    def step(state, inputs):
        (query, key, value, log_decay, strength), starts = inputs
        query, key = (x.repeat(2, axis=1) for x in (query, key))
        state = jnp.where(starts[:, None, None, None], 0, state) * jnp.exp(log_decay)[..., None, None]
        error = value - jnp.einsum("bhkv,bhk->bhv", state, key)
        state += jnp.einsum("bh,bhk,bhv->bhkv", strength, key, error)
        return state, jnp.einsum("bhkv,bhk->bhv", state, query)

    by_token = jax.tree.map(lambda x: x.swapaxes(0, 1), (tokens, starts))
    state, outputs = jax.lax.scan(step, jnp.zeros((2, 4, 6, 5)), by_token)
    return outputs.swapaxes(0, 1), state


def results_and_gradients(rule, tokens, starts):
    def run(tokens):
        outputs, state = rule(tokens, starts)
        return jnp.sin(outputs).sum() + jnp.cos(state).sum(), (outputs, state)

    gradients, results = jax.jit(jax.grad(run, has_aux=True))(tokens)
    return gradients._asdict(), results


@pytest.mark.smoke
@pytest.mark.parametrize(("length", "chunk"), [(45, 8), pytest.param(150, 64, marks=pytest.mark.slow)])
def test_chunks_and_their_gradients_follow_the_recurrence(length, chunk):
    inputs = operands(length)
    chunked = results_and_gradients(lambda *inputs: delta_rule.in_chunks(*inputs, chunk, FLOAT32), *inputs)
    kit.assert_close(chunked, results_and_gradients(by_formula, *inputs), 3e-5)


@pytest.mark.slow
def test_one_key_repeated_at_full_strength_stays_exact():
    """The triangular system is then all ones, on which a power series of the inverse loses every digit."""
    tokens, starts = operands(128)
    same = tokens._replace(
        key=tokens.key[:, :1].repeat(128, 1), log_decay=0 * tokens.log_decay, strength=np.ones_like(tokens.strength)
    )
    chunked = jax.jit(lambda tokens: delta_rule.in_chunks(tokens, starts & False, 64, FLOAT32))(same)
    kit.assert_close(chunked, by_formula(same, starts & False))


@pytest.mark.slow
def test_weak_decays_after_strong_ones_keep_their_digits():
    tokens, starts = operands(64)
    tokens.log_decay[:, :32] = -300
    chunked = jax.jit(lambda tokens: delta_rule.in_chunks(tokens, starts & False, 64, FLOAT32))(tokens)
    kit.assert_close(chunked, by_formula(tokens, starts & False))


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    def scratch(length):
        gradient = jax.grad(lambda *inputs: delta_rule.in_chunks(*inputs, 64, FLOAT32)[0].sum())
        return jax.jit(gradient).lower(*operands(length)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(32768) < 17 * scratch(2048)
