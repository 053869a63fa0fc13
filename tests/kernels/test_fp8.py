import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.kernels.fp8 import Fp8
from tests import kit


def rounded(x, dtype=jnp.float8_e4m3fn, bound=None):
    """Rounds with NumPy, after a scale that takes the bound to the type's largest value."""
    largest = np.float32(jnp.finfo(dtype).max)
    scale = np.float32(bound or np.abs(x).max()) / largest
    return np.clip(x / scale, -largest, largest).astype(dtype).astype(np.float32) * scale


@pytest.mark.parametrize("bounds", [(None, None, None), (1.0, 224.0, 2.0)])
def test_a_product_and_its_gradients_are_those_of_the_rounded_operands(bounds):
    x, weight, grad = np.random.default_rng(0).normal(size=(3, 16, 16)).astype(np.float32)
    y, pull_back = jax.vjp(Fp8(*bounds), x, weight)
    small_x = rounded(x, bound=bounds[0])
    small_weight = rounded(weight, bound=bounds[1])
    small_grad = rounded(grad, jnp.float8_e5m2, bounds[2])
    expected = small_x @ small_weight, small_grad @ small_weight.T, small_x.T @ small_grad
    kit.assert_close([y, *pull_back(grad)], list(expected))


@pytest.mark.parametrize("bound", [None, 1.0])
def test_clipping_does_not_hide_an_infinity(bound):
    x = np.ones((4, 4), np.float32)
    x[0, 0] = np.inf
    assert not np.isfinite(Fp8(bound)(x, np.ones((4, 4), np.float32))).all()


def test_each_calibration_key_sets_its_bound():
    job = kit.job(
        quantization="fp8_full",
        act_quantization_calibration_method="fixed,-8,8",
        weight_quantization_calibration_method="'fixed,-224,224'",
        bwd_quantization_calibration_method="fixed,-2,2",
    )
    assert job.model.execution.matmul.quantized == Fp8(8, 224, 2)


@pytest.mark.parametrize(
    ("quantization", "method"), [("fp8_full", "rms"), ("fp8_full", "fixed,0,1"), ("int8", "fixed,-1,1")]
)
def test_a_calibration_that_would_not_be_followed_is_refused(quantization, method):
    with pytest.raises(Refusal, match="act_quantization_calibration_method"):
        kit.job(quantization=quantization, act_quantization_calibration_method=method)


@pytest.mark.parametrize("path", [{}, {"sparse_matmul": False, "capacity_factor": 1.25}], ids=str)
def test_fp8_full_reaches_the_experts(path):
    experts = {"decoder_block": "mixtral", "num_experts": 4, "num_experts_per_tok": 2, "grouped_matmul": "batched"}
    text = kit.job(quantization="fp8_full", **experts | path).lower().as_text()
    operands = re.findall(r"dot_general.* : \(tensor<(\w+)>, tensor<(\w+)>\)", text)
    with_hidden_width = [pair for pair in operands if re.search(r"\b48x|x48x", " ".join(pair))]
    assert with_hidden_width
    assert all("f8E" in operand for pair in with_hidden_width for operand in pair)
