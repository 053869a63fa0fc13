import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.grouped_matmul import ExpertProblem, GroupedMatmul
from MaxText.kernels.grouped_matmul.batched import Batched
from MaxText.kernels.grouped_matmul.loop import Loop
from MaxText.kernels.grouped_matmul.megablox import Megablox
from MaxText.kernels.matmul import Matmul
from tests import kit
from tests.kernels.test_fp8 import rounded

FLOAT32 = Matmul(jnp.dtype(jnp.float32), "default", "cpu")
KERNELS = [
    pytest.param(Loop(FLOAT32), id="loop"),
    pytest.param(Batched(FLOAT32, tile=24), id="batched"),
    pytest.param(Megablox(FLOAT32), id="megablox", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("recipe", [None, Fp8()], ids=["wide", "fp8"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_empty_and_uneven_groups_with_rubbish_after_them(kernel, recipe):
    sizes = np.array([0, 331, 1, 0, 68], np.int32)
    sizes += -sizes % kernel.alignment
    groups = np.repeat(np.arange(5), sizes)
    used = len(groups)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(kernel.padded_rows(400, 5), 24)).astype(np.float32)
    x[used:] = np.nan
    weights = rng.normal(size=(5, 24, 40)).astype(np.float32)
    grad = rng.normal(size=(used, 40)).astype(np.float32)

    def results(product, x, weights, grad):
        y, pull_back = jax.vjp(product, x, weights)
        x_grad, weight_grad = pull_back(grad)
        return y, x_grad[:used], weight_grad

    matmul = GroupedMatmul(kernel, recipe)
    ours = jax.jit(lambda *operands: results(lambda x, w: matmul(x, w, sizes)[:used], *operands))(x, weights, grad)
    x = x[:used]
    if recipe:
        x, weights, grad = rounded(x), rounded(weights), rounded(grad, jnp.float8_e5m2)
    kit.assert_close(ours, results(lambda x, w: jnp.einsum("mk,mkn->mn", x, w[groups]), x, weights, grad), 1e-4)


def test_batched_tiles_hold_the_rows_however_they_are_grouped():
    rng = np.random.default_rng(0)
    for _ in range(300):
        rows = int(rng.integers(1, 5000))
        groups = int(rng.integers(1, 70))
        kernel = Batched.for_rows(FLOAT32, rows, groups)
        for sizes in (rng.multinomial(rows, rng.dirichlet(np.ones(groups))), np.ones(min(groups, rows), int)):
            sizes[0] += rows - sizes.sum()
            assert (sizes + -sizes % kernel.tile).sum() <= kernel.padded_rows(rows, groups)


@pytest.mark.parametrize("name", ["pallas", "tokamax"])
def test_a_gpu_kernel_is_refused_without_a_gpu(name):
    with pytest.raises(Refusal, match="needs a GPU"):
        ExpertProblem(FLOAT32, None, 8, ((2, 128, 128),)).kernel(name, jax.devices()[0])
