import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from MaxText.kernels.cross_entropy import Head
from MaxText.kernels.matmul import Matmul
from MaxText.parallel.mesh import build_layout
from tests import kit

pytestmark = pytest.mark.smoke


def head(devices=1, tensor=1, **options):
    layout = build_layout(kit.config(ici_tensor_parallelism=tensor).mesh, jax.devices()[:devices])
    return Head(Matmul(jnp.dtype(jnp.float32), "default", "cpu"), layout, **options)


@pytest.mark.parametrize(
    ("devices", "tensor", "skips"), [(1, 1, False), (8, 1, False), (8, 4, False), (1, 1, True), (8, 4, True)]
)
def test_the_fused_loss_equals_the_plain_one(devices, tensor, skips):
    rng, batch = np.random.default_rng(0), kit.packed_batch(vocab_size=60)
    hidden, kernel = rng.normal(size=(8, 16, 24)).astype(np.float32), rng.normal(size=(24, 64)).astype(np.float32)
    fused = head(devices, tensor, vocab_size=60, scale=0.5, soft_cap=4.0, chunk_logits=400, skips=skips)

    def plain(hidden, kernel):
        logits = 4 * jnp.tanh(hidden @ kernel[:, :60] * 0.5 / 4)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
        return ((losses + 0.01 * jax.nn.logsumexp(logits, -1) ** 2) * batch.loss_weights).sum() / 7

    def ours(hidden, kernel):
        return fused.loss(hidden, kernel, batch.targets, batch.loss_weights, 0.01).objective / 7

    kit.assert_close(*(jax.jit(jax.value_and_grad(loss, (0, 1)))(hidden, kernel) for loss in (ours, plain)))


@pytest.mark.parametrize(("with_a_loss", "chunks"), [(0, 0), (129, 2), (1024, 8)])
def test_only_the_chunks_that_hold_a_loss_are_scored(with_a_loss, chunks, monkeypatch):
    scored = []
    padded_logits = Head.padded_logits

    def counting(self, hidden, kernel):
        jax.debug.callback(lambda: scored.append(len(hidden)))
        return padded_logits(self, hidden, kernel)

    monkeypatch.setattr(Head, "padded_logits", counting)
    weights = np.random.default_rng(0).permutation(np.arange(1024) < with_a_loss).reshape(2, 512).astype(np.float32)
    losses = jax.jit(head(vocab_size=16, skips=True).token_losses)(
        np.ones((2, 512, 4), np.float32), np.ones((4, 16), np.float32), np.zeros((2, 512), int), weights
    )
    np.testing.assert_allclose(losses, np.log(16) * weights, rtol=1e-6)
    jax.effects_barrier()
    assert scored == [128] * chunks


def test_the_head_skips_where_prompts_or_padding_are_expected():
    skips = [
        kit.job(**keys).model.head.skips for keys in ({}, {"use_sft": True}, {"use_dpo": True}, {"packing": False})
    ]
    assert skips == [False, True, True, True]


def test_the_logits_never_exist_whole():
    fused, shape = head(vocab_size=32768), (8, 2048)
    gradient = jax.grad(lambda *x: fused.loss(*x, jnp.zeros(shape, int), jnp.ones(shape)).objective, (0, 1))
    operands = (jax.ShapeDtypeStruct(size, jnp.float32) for size in ((*shape, 16), (16, 32768)))
    assert jax.jit(gradient).lower(*operands).compile().memory_analysis().temp_size_in_bytes < 8 * 2048 * 32768 * 4 / 8


def test_the_bfloat16_matmul_and_its_gradients_equal_float32_on_rounded_operands():
    rng = np.random.default_rng(0)
    x, weight = (rng.normal(size=size).astype(jnp.bfloat16).astype(np.float32) for size in ((3, 5, 4, 6), (4, 6, 7)))

    def results(dtype):
        matmul = Matmul(jnp.dtype(dtype), "default", "cpu")
        return jax.value_and_grad(lambda *operands: jnp.square(matmul(*operands, 2).astype(float)).sum(), (0, 1))(
            x, weight
        )

    kit.assert_close(results("bfloat16"), results("float32"), 1e-2)
