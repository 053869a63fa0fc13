import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.kernels.attention import AttentionKernel, blockwise, dot_product
from MaxText.kernels.attention.options import AttentionOptions, chunk_segments
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.matmul import Matmul
from MaxText.parallel.mesh import build_layout
from tests import kit

FLOAT32 = Matmul(jnp.dtype(jnp.float32), "default", "cpu")
BACK_ENDS = {
    "dot_product": dot_product.attend,
    "blockwise": functools.partial(blockwise.attend, block=32),
    "even blocks": blockwise.attend,
    "splash": lambda *operands: kernel("splash")(*operands),
}


def kernel(name, devices=1, **keys):
    config = kit.config(attention=name, sa_block_q=128, sa_block_kv=128, **keys)
    return AttentionKernel(config.attention, build_layout(config.mesh, jax.devices()[:devices]))


def operands(length, channels=8):
    rng = np.random.default_rng(0)
    query, key, value = (rng.normal(size=(2, length, heads, channels)).astype(np.float32) for heads in (4, 2, 2))
    return query * channels**-0.5, key, value, kit.packed_batch(2, length).segment_ids


def output_and_gradients(attend, query, key, value, segments, options):
    def run(query, key, value):
        mixed, pull = jax.vjp(lambda *qkv: attend(*qkv, segments, options), query, key, value)
        return mixed, pull(jnp.cos(jnp.arange(mixed.size, dtype=mixed.dtype)).reshape(mixed.shape))

    return jax.jit(run)(query, key, value)


def test_the_reference_follows_the_formula():
    query, key, value, segments = operands(12)
    mixed = dot_product.attend(query, key, value, segments, AttentionOptions(FLOAT32, window=4, soft_cap=2.0))
    for row, position, head in np.ndindex(2, 12, 4):
        seen = [i for i in range(max(0, position - 3), position + 1) if segments[row, i] == segments[row, position]]
        weights = np.exp(2 * np.tanh(key[row, seen, head // 2] @ query[row, position, head] / 2))
        expected = weights @ value[row, seen, head // 2] / weights.sum()
        np.testing.assert_allclose(mixed[row, position, head], expected, atol=1e-5)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "length", "packed", "options"),
    [
        ("blockwise", 96, False, {}),
        ("blockwise", 100, True, {}),
        ("even blocks", 330, True, {}),
        ("blockwise", 100, True, {"window": 40, "soft_cap": 1.5}),
        ("splash", 200, True, {"window": 150, "soft_cap": 1.5}),
        ("splash", 256, True, {}),
    ],
)
def test_fast_kernels_equal_the_reference(name, length, packed, options):
    query, key, value, segments = operands(length)
    inputs = query, key, value, segments if packed else None, AttentionOptions(FLOAT32, **options)
    kit.assert_close(output_and_gradients(BACK_ENDS[name], *inputs), output_and_gradients(dot_product.attend, *inputs))


@pytest.mark.parametrize("name", BACK_ENDS)
def test_a_document_does_not_see_its_neighbour(name):
    query, key, value, _ = operands(128)
    segments, options = np.repeat([[1, 2]] * 2, [50, 78], axis=1), AttentionOptions(FLOAT32)
    together = jax.jit(BACK_ENDS[name], static_argnums=4)(query, key, value, segments, options)
    kit.assert_close(together[:, 50:], dot_product.attend(query[:, 50:], key[:, 50:], value[:, 50:], None, options))


def test_blockwise_memory_is_linear_in_the_length():
    def scratch(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 8), jnp.float32)
        gradient = jax.grad(lambda *qkv: blockwise.attend(*qkv, None, AttentionOptions(FLOAT32)).sum(), (0, 1, 2))
        return jax.jit(gradient).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert scratch(16384) < 4.5 * scratch(4096) < 4096**2 * 4


def test_blockwise_dropout_has_the_gradient_of_its_own_mask():
    query, key, value, segments = operands(64)
    options = AttentionOptions(FLOAT32, dropout_rate=0.3)
    total = jax.jit(
        lambda x: jnp.sin(BACK_ENDS["blockwise"](x, key, value, segments, options, jax.random.key(0))).sum()
    )
    direction = np.random.default_rng(1).normal(size=query.shape).astype(np.float32)
    measured = (total(query + 2e-3 * direction) - total(query - 2e-3 * direction)) / 4e-3
    assert float((jax.grad(total)(query) * direction).sum()) == pytest.approx(float(measured), rel=0.02)


@pytest.mark.parametrize(
    ("name", "length", "window"), [("blockwise", 90, 0), ("splash", 500, 0), ("splash", 1024, 200)]
)
def test_a_split_sequence_equals_the_whole(name, length, window):
    inputs = *operands(length), AttentionOptions(FLOAT32, window=window)
    split = kernel(name, 4, ici_sequence_parallelism=4)
    kit.assert_close(output_and_gradients(split, *inputs), output_and_gradients(dot_product.attend, *inputs))


SINKS = np.array([-1, 0.5, 2, 0], np.float32)


def test_sinks_and_chunks_follow_the_formula():
    query, key, value, segments = operands(12)
    positions = kit.packed_batch(2, 12).positions
    options = AttentionOptions(FLOAT32, window=3, chunked=True)
    attend = jax.jit(
        lambda *qkv: dot_product.attend(*qkv, chunk_segments(segments, positions, options), options, None, SINKS)
    )
    mixed = np.asarray(attend(query, key, value))
    for row, index, head in np.ndindex(2, 12, 4):
        seen = slice(index - positions[row, index] % 3, index + 1)
        weights = np.exp(key[row, seen, head // 2] @ query[row, index, head])
        expected = weights @ value[row, seen, head // 2] / (weights.sum() + np.exp(SINKS[head]))
        np.testing.assert_allclose(mixed[row, index, head], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "mesh", "tolerance"),
    [
        ("blockwise", {}, 1e-5),
        pytest.param("splash", {}, 1e-5, marks=pytest.mark.slow),
        pytest.param("sage", {}, 0.02, marks=pytest.mark.exhaustive),
        pytest.param(
            "splash", {"ici_sequence_parallelism": 2, "ici_tensor_parallelism": 2}, 1e-5, marks=pytest.mark.exhaustive
        ),
    ],
    ids=str,
)
def test_sinks_and_chunks_in_the_fast_kernels_equal_the_reference(name, mesh, tolerance):
    query, key, value, segments = operands(256)
    options = AttentionOptions(FLOAT32, window=40, chunked=True)
    positions = kit.packed_batch(2, 256).positions

    def output_and_all_gradients(attend):
        def run(query, key, value, sinks):
            mixed = attend(query, key, value, chunk_segments(segments, positions, options), options, None, sinks)
            return jnp.sin(mixed).sum(), mixed

        return jax.jit(jax.grad(run, (0, 1, 2, 3), has_aux=True))(query, key + 0.5, value, SINKS)

    fast = kernel(name, 8 if mesh else 1, **mesh)
    kit.assert_close(output_and_all_gradients(fast), output_and_all_gradients(dot_product.attend), tolerance)


def test_a_split_sequence_gives_each_device_the_same_work():
    order = SequenceSplit(("sequence",), 4).query_order(16)
    assert [sorted(set(row // 2)) for row in order] == [[0, 7], [1, 6], [2, 5], [3, 4]]


def test_sage_rounds_the_scores_slightly_even_when_the_keys_share_a_large_offset():
    query, key, value, segments = operands(128, channels=96)
    inputs = query, key + 20, value, segments, AttentionOptions(FLOAT32)
    ours, exact = output_and_gradients(kernel("sage"), *inputs), output_and_gradients(dot_product.attend, *inputs)
    kit.assert_close(ours, exact, 0.02)
    assert np.abs(ours[0] - exact[0]).max() > 1e-3


@pytest.mark.parametrize("name", ["blockwise", "splash"])
def test_head_size_96(name):
    inputs = *operands(128, channels=96), AttentionOptions(FLOAT32)
    kit.assert_close(jax.jit(BACK_ENDS[name], static_argnums=4)(*inputs), dot_product.attend(*inputs))
