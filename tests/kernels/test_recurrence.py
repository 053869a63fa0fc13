import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.kernels import recurrence
from MaxText.kernels.matmul import Matmul
from tests import kit

RULES = ["delta", "channels", "adding"]
slow = pytest.mark.slow
exhaustive = pytest.mark.exhaustive


def operands(rule, length):
    rng = np.random.default_rng(0)
    query, key = rng.normal(size=(2, 2, length, 4 if rule == "channels" else 2, 6))
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    value = rng.normal(size=(2, length, 4, 5))
    log_decay = -rng.random((2, length, 4)) * [0.01, 0.3, 2, 20]
    if rule == "channels":
        log_decay = log_decay[..., None] * rng.random(key.shape) ** 2
    arrays = query, key, value, log_decay, 2 * rng.random((2, length, 4))
    return recurrence.Tokens(*(x.astype(np.float32) for x in arrays)), rng.random((2, length)) < 0.1


def in_chunks(rule, chunk, platform="cpu", dtype="float32"):
    """Any other platform gives an accelerator's form, which a CPU can run too."""
    matmul = Matmul(jnp.dtype(dtype), "default", platform)
    return lambda tokens, starts: recurrence.in_chunks(tokens, starts, chunk, matmul, corrects=rule != "adding")


def by_formula(rule):
    def step(state, inputs):
        (query, key, value, log_decay, strength), starts = inputs
        query, key = (x.repeat(4 // x.shape[1], axis=1) for x in (query, key))
        state = jnp.where(starts[:, None, None, None], 0, state) * jnp.exp(log_decay).reshape(2, 4, -1, 1)
        if rule != "adding":
            value -= jnp.einsum("bhkv,bhk->bhv", state, key)
        state += jnp.einsum("bh,bhk,bhv->bhkv", strength, key, value)
        return state, jnp.einsum("bhkv,bhk->bhv", state, query)

    def run(tokens, starts):
        by_token = jax.tree.map(lambda x: x.swapaxes(0, 1), (tokens, starts))
        state, outputs = jax.lax.scan(step, jnp.zeros((2, 4, 6, 5)), by_token)
        return outputs.swapaxes(0, 1), state

    return run


def results_and_gradients(function, tokens, starts):
    def run(tokens):
        outputs, state = function(tokens, starts)
        rng = np.random.default_rng(1)  # Fixed weights, so that rounding a result does not change its own gradient.
        return sum((x * rng.normal(size=x.shape).astype(np.float32)).sum() for x in (outputs, state)), (outputs, state)

    gradients, results = jax.jit(jax.grad(run, has_aux=True))(tokens)
    return gradients._asdict(), results


@pytest.mark.parametrize(
    ("rule", "length", "chunk", "platform"),
    [
        *(pytest.param(rule, 45, 8, "cpu", marks=pytest.mark.smoke) for rule in RULES),
        *(pytest.param(rule, 150, 64, "gpu", marks=slow) for rule in RULES),
        pytest.param("delta", 150, 50, "cpu", marks=exhaustive),
        pytest.param("channels", 1, 64, "cpu", marks=exhaustive),
    ],
)
def test_chunks_and_their_gradients_follow_the_recurrence(rule, length, chunk, platform):
    inputs = operands(rule, length)
    chunked = results_and_gradients(in_chunks(rule, chunk, platform), *inputs)
    kit.assert_close(chunked, results_and_gradients(by_formula(rule), *inputs), 3e-5)


@exhaustive
@pytest.mark.parametrize("rule", RULES)
def test_the_state_passes_between_spans_of_several_chunks(rule, monkeypatch):
    monkeypatch.setattr(recurrence, "_SPAN_TOKENS", 24)
    inputs = operands(rule, 61)
    chunked = results_and_gradients(in_chunks(rule, 8, "gpu"), *inputs)
    kit.assert_close(chunked, results_and_gradients(by_formula(rule), *inputs), 3e-5)


@slow
def test_one_key_repeated_at_full_strength_stays_exact():
    """The triangular system is then all ones, on which a power series of the inverse loses every digit."""
    tokens, starts = operands("delta", 128)
    same = tokens._replace(
        key=tokens.key[:, :1].repeat(128, 1), log_decay=0 * tokens.log_decay, strength=np.ones_like(tokens.strength)
    )
    kit.assert_close(jax.jit(in_chunks("delta", 64))(same, starts & False), by_formula("delta")(same, starts & False))


@slow
@pytest.mark.parametrize("rule", RULES)
def test_weak_decays_after_strong_ones_keep_their_digits(rule):
    tokens, starts = operands(rule, 64)
    tokens.log_decay[:, :32] = -300
    kit.assert_close(jax.jit(in_chunks(rule, 64))(tokens, starts & False), by_formula(rule)(tokens, starts & False))


@exhaustive
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("rule", RULES)
def test_bfloat16_follows_the_recurrence_under_any_decay(rule, platform):
    tokens, starts = operands(rule, 150)
    tokens.log_decay[:, :, 2] *= 1e4
    tokens.log_decay[:, ::7, 1] = -1e30
    narrow = recurrence.Tokens(*(x.astype(jnp.bfloat16) for x in tokens[:3]), *tokens[3:])
    chunked = results_and_gradients(in_chunks(rule, 64, platform, "bfloat16"), narrow, starts)
    kit.assert_close(chunked, results_and_gradients(by_formula(rule), tokens, starts), 5e-2)


@pytest.mark.parametrize("rule", [pytest.param(rule, marks=slow if rule == "delta" else exhaustive) for rule in RULES])
def test_memory_is_linear_in_the_length(rule):
    def scratch(length):
        gradient = jax.grad(lambda *inputs: in_chunks(rule, 64)(*inputs)[0].sum())
        return jax.jit(gradient).lower(*operands(rule, length)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(32768) < 17 * scratch(2048)
