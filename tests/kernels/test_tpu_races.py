"""The TPU's kernels in Pallas's TPU interpreter, which simulates the chip's memories and looks for data races."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import tpu as pltpu

from MaxText.kernels.attention import AttentionProblem
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.grouped_matmul import ExpertProblem
from MaxText.kernels.matmul import Matmul
from MaxText.kernels.race.attention import AttentionTrial
from MaxText.kernels.race.experts import GroupedMatmulTrial
from MaxText.kernels.race.trial import largest_error
from tests.kernels.test_attention import kernel

pytestmark = pytest.mark.slow
FLOAT32 = Matmul(jnp.dtype(jnp.float32), "highest", "tpu")


def splash():
    operands = tuple(jax.ShapeDtypeStruct((1, 256, heads, 128), jnp.float32) for heads in (2, 1, 1))
    problem = AttentionProblem(operands, AttentionOptions(FLOAT32, window=150), True, True, False, None)
    return AttentionTrial(kernel("splash"), problem)


def megablox():
    return GroupedMatmulTrial(jax.devices()[0], ExpertProblem(FLOAT32, None, 600, ((4, 128, 128),)), 0)


@pytest.mark.parametrize(("make_trial", "name"), [(splash, "splash"), (megablox, "auto")])
def test_a_kernel_has_no_race_and_equals_the_reference(make_trial, name, capsys):
    trial = make_trial()
    operands = jax.jit(trial.make_operands)()
    pltpu.reset_tpu_interpret_mode_state()
    with pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)):
        ours = jax.block_until_ready(jax.jit(lambda operands: trial.candidate(name, operands))(operands))
    raced = set(re.findall(r"(?:read|write) of (.*?) from", capsys.readouterr().out))
    if name == "splash":  # An older splash keeps three sums in unread outputs of two axes. Its results have three.
        raced = {place for place in raced if not re.fullmatch(r"\('hbm'.*\[\((slice\(0, 128, 1\)(, )?){2}\)\]", place)}
    assert not raced
    assert largest_error(ours, jax.jit(trial.reference)(operands)) < 1e-4
