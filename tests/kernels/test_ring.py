"""Attention from a kernel's two passes: over a ring of devices, with sinks, and in overlapping pieces."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.kernels.attention import blockwise, dot_product, fused
from MaxText.kernels.attention.options import AttentionOptions, Span
from tests import kit
from tests.kernels.test_attention import FLOAT32, SINKS, kernel, operands


def output_and_gradients(attend, length, packed=True, sinks=None, **options):
    query, key, value, segments = operands(length)

    def run(query, key, value, sinks):
        mixed = attend(
            query, key, value, segments if packed else None, AttentionOptions(FLOAT32, **options), None, sinks
        )
        return jnp.sin(mixed).sum(), mixed

    return jax.jit(jax.grad(run, (0, 1, 2, 3), has_aux=True))(query, key, value, sinks)


@pytest.mark.parametrize(
    ("devices", "length", "case"),
    [
        pytest.param(8, 90, {"window": 50, "sinks": SINKS, "soft_cap": 1.5}, marks=pytest.mark.smoke),
        pytest.param(8, 64, {"packed": False}, marks=pytest.mark.slow),
        pytest.param(2, 600, {}, marks=pytest.mark.slow),
        pytest.param(4, 512, {"window": 100, "sinks": SINKS}, marks=pytest.mark.slow, id="only the neighbour"),
        pytest.param(4, 512, {"window": 128, "packed": False}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_ring_of_more_devices_than_heads_equals_one_device(devices, length, case):
    ring = kernel("blockwise", devices, ici_sequence_parallelism=devices, context_parallel_strategy="ring")
    expected = output_and_gradients(dot_product.attend, length, **case)
    kit.assert_close(output_and_gradients(ring, length, **case), expected)


@pytest.mark.slow
def test_a_model_on_a_ring_of_eight_has_the_loss_and_the_gradients_of_one_device():
    model = {"max_target_length": 64, "attention_pattern": ["local_sliding", "global"], "sliding_window_size": 20}
    ring = kit.job(8, **model, ici_sequence_parallelism=8, context_parallel_strategy="ring", remat_policy="minimal")
    kit.assert_close(kit.loss_and_gradients(ring), kit.loss_and_gradients(kit.job(**model, attention="dot_product")))


def test_a_ring_never_holds_a_whole_row_of_keys():
    def program(strategy):
        split = kernel("blockwise", 8, ici_sequence_parallelism=8, context_parallel_strategy=strategy)
        x = jax.ShapeDtypeStruct((1, 256, 2, 8), jnp.float32)
        return str(jax.make_jaxpr(jax.grad(lambda x: split(x, x, x, None, AttentionOptions(FLOAT32)).sum()))(x))

    assert "all_gather" in program("all_gather")
    assert "all_gather" not in program("ring")


@pytest.mark.slow
def test_split_heads_equal_one_device_with_fewer_kv_heads_than_devices():
    split = kernel("blockwise", 4, ici_sequence_parallelism=4, context_parallel_strategy="ulysses")
    expected = output_and_gradients(dot_product.attend, 64, sinks=SINKS)
    kit.assert_close(output_and_gradients(split, 64, sinks=SINKS), expected)


@pytest.mark.parametrize(
    ("name", "strategy", "dropout", "message"),
    [
        ("blockwise", "ulysses", 0, "4 do not go into 8"),
        ("blockwise", "ring", 0.1, "no attention dropout"),
        ("splash", "ring", 0, "splash attention has no"),
        ("dot_product", "ulysses", 0, "dot_product attention has no"),
    ],
)
def test_a_strategy_that_cannot_run_is_refused(name, strategy, dropout, message):
    with pytest.raises(Refusal, match=message):
        split = kernel(name, 8, ici_sequence_parallelism=8, context_parallel_strategy=strategy)
        split(*operands(64), AttentionOptions(FLOAT32, dropout_rate=dropout), jax.random.key(0))


class WithoutWindows(types.SimpleNamespace):
    """A back end that would pay for the whole row, as the GPU's do. It notes the shapes that it is given."""

    __hash__ = object.__hash__
    backward = staticmethod(blockwise.backward)

    def forward(self, operands, span, options):
        self.shape = operands.query.shape[:2]
        return blockwise.forward(operands, span, options)

    def skips_outside_window(self, span):
        return False


def through_fused(back_end, query, key, value, segments, options, _, sinks):
    span = Span.of_rows(segments, options.window)
    return fused.attend(back_end, fused.Operands(query, key, value), span, options, sinks)


@pytest.mark.slow
@pytest.mark.parametrize("packed", [True, False])
def test_a_short_window_runs_as_overlapping_pieces_and_equals_the_reference(packed):
    back_end = WithoutWindows()
    case = {"packed": packed, "window": 128, "sinks": SINKS}
    ours = output_and_gradients(functools.partial(through_fused, back_end), 2048, **case)
    assert back_end.shape == (2 * 4, 128 + 512)
    kit.assert_close(ours, output_and_gradients(dot_product.attend, 2048, **case))


def test_a_span_is_the_mask_of_the_reference():
    segments = np.array([[1, 1, 1, 1, 2, 2]])
    expected = [[i - 3 < j <= i and segments[0, i] == segments[0, j] for j in range(6)] for i in range(6)]
    assert Span.of_rows(segments, 3).mask(1, 6, 6)[0].tolist() == expected
