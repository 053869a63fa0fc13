"""Each form of a CPU's product against NumPy, on both kinds of processor."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.kernels import matmul
from MaxText.kernels.matmul import Matmul, OutputsFirst

BFLOAT16 = Matmul(jnp.dtype(jnp.bfloat16), "default", "cpu")
FLOAT32 = Matmul(jnp.dtype(jnp.float32), "default", "cpu")


@pytest.fixture(params=[False, True], ids=["native", "emulated"])
def processor(request, monkeypatch):
    monkeypatch.setattr(matmul, "emulates_bfloat16", lambda: request.param)


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(np.float32) for shape in shapes]


def rounded(x):
    return x.astype(jnp.bfloat16).astype(np.float64)


@pytest.mark.smoke
@pytest.mark.parametrize(("rows", "inputs"), [(1, 48), (1, 50), (8, 48), (40, 48)])
def test_a_bfloat16_product_is_that_of_the_rounded_operands(processor, rows, inputs):
    x, kernel = normal((1, rows, inputs), (inputs, 20))
    actual = jax.jit(lambda x, kernel: BFLOAT16.by_head_kernel(x, kernel))(x, kernel)
    np.testing.assert_allclose(actual, rounded(x) @ rounded(kernel), atol=1e-4)


def test_the_gradients_of_a_bfloat16_product(processor):
    x, weight, grad = normal((2, 20, 3, 8), (3, 8, 10), (2, 20, 10))
    loss = jax.grad(lambda x, weight: (BFLOAT16(x, weight, 2) * grad).sum(), (0, 1))
    x_grad, weight_grad = jax.jit(loss)(x, weight)
    np.testing.assert_allclose(x_grad, np.einsum("bln,hcn->blhc", rounded(grad), rounded(weight)), rtol=2**-7)
    np.testing.assert_allclose(weight_grad, np.einsum("blhc,bln->hcn", rounded(x), rounded(grad)), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 8, 40])
def test_a_transposed_weight_stands_for_the_plain_one(rows):
    x, weight = normal((rows, 1, 3, 8), (3, 8, 2, 5))
    transposed = OutputsFirst.of(weight, 2)
    np.testing.assert_array_equal(transposed[...], weight)
    np.testing.assert_allclose(jax.jit(FLOAT32, static_argnums=2)(x, transposed, 2), np.tensordot(x, weight), atol=1e-5)


@pytest.mark.parametrize(
    ("machine", "flags", "emulates"),
    [("x86_64", "avx2 fma", True), ("x86_64", "avx512f avx512_bf16", False), ("aarch64", "asimd", False)],
)
def test_the_processor_is_known_by_its_flags(tmp_path, monkeypatch, machine, flags, emulates):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.setattr(matmul, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(matmul.platform, "machine", lambda: machine)
    assert matmul.emulates_bfloat16.__wrapped__() == emulates
