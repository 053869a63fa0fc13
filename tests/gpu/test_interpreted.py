"""The GPU's hand-written kernels, forward and backward, in Pallas's interpreter and against float32 references."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from MaxText.kernels.attention import AttentionProblem, fused
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.grouped_matmul import ExpertProblem
from MaxText.kernels.matmul import Matmul
from MaxText.kernels.race.attention import AttentionTrial
from MaxText.kernels.race.experts import GroupedMatmulTrial
from MaxText.kernels.race.trial import largest_error
from tests.kernels import stand_ins
from tests.kernels.test_attention import kernel

pytestmark = [pytest.mark.gpu_compiler, pytest.mark.slow, stand_ins.needs_tokamax]
BFLOAT16 = Matmul(jnp.dtype(jnp.bfloat16), "default", "gpu")
exhaustive = pytest.mark.exhaustive


def interpreted_error(trial, name):
    operands = jax.jit(trial.make_operands)()
    with stand_ins.interpreted_hopper(detect_races=name == "pallas"):
        ours = jax.block_until_ready(jax.jit(lambda operands: trial.candidate(name, operands))(operands))
    return float(largest_error(jax.device_get(ours), jax.jit(trial.reference)(operands)))


@pytest.mark.parametrize(
    ("name", "widths", "matrix", "recipe", "tolerance"),
    [
        ("pallas", (320, 192), 0, None, 0.01),
        ("pallas", (128, 192), 1, None, 0.01),
        ("pallas", (256, 192), 0, Fp8(narrow_scales=True), 0.12),
        pytest.param("pallas", (192, 128), 1, Fp8(), 0.12, marks=exhaustive),
        pytest.param("tokamax", (192, 128), 0, None, 0.01, marks=exhaustive),
    ],
    ids=str,
)
def test_a_grouped_matmul_with_an_empty_run_and_widths_that_are_no_whole_tiles(name, widths, matrix, recipe, tolerance):
    problem = ExpertProblem(BFLOAT16, recipe, 400, ((3, *widths),) * 2)
    trial = GroupedMatmulTrial(jax.devices()[0], problem, matrix)
    assert problem.obstacle(name, trial.device) == ""
    assert interpreted_error(trial, name) < tolerance


@pytest.mark.parametrize(
    ("length", "sizes", "options", "strategy"),
    [
        pytest.param(256, (64, 64), {"soft_cap": 3.0}, "ring", id="a ring with a soft cap"),
        pytest.param(256, (192, 128), {"window": 50}, "", id="latent attention's sizes and a window", marks=exhaustive),
        pytest.param(256, (256, 256), {}, "", id="heads of 256", marks=exhaustive),
        pytest.param(256, (64, 64), {}, "all_gather", id="gathered keys", marks=exhaustive),
        pytest.param(512, (64, 64), {"window": 100}, "", id="a window in pieces", marks=exhaustive),
    ],
)
def test_tokamax_with_packed_rows_and_sinks(length, sizes, options, strategy):
    shapes = (1, length, 2, sizes[0]), (1, length, 1, sizes[0]), (1, length, 1, sizes[1])
    operands = tuple(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    split = SequenceSplit(("sequence",), 2, strategy) if strategy else None
    problem = AttentionProblem(
        operands, dataclasses.replace(AttentionOptions(BFLOAT16), **options), True, True, False, split
    )
    with mock.patch.multiple(fused, _PIECE_IN_WINDOWS=2, _LEAST_PIECES=2):
        assert interpreted_error(AttentionTrial(kernel("blockwise"), problem), "tokamax") < 0.05
