"""On a machine with an NVIDIA GPU: JAX_PLATFORMS=cuda pytest -m gpu"""

import jax
import jax.numpy as jnp
import pytest

from MaxText.kernels import race
from MaxText.kernels.attention import dot_product
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.matmul import Matmul
from MaxText.planning import kernel_choice
from tests import kit
from tests.kernels.test_attention import kernel, operands, output_and_gradients

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs JAX_PLATFORMS=cuda")]

BFLOAT16 = Matmul(jnp.dtype(jnp.bfloat16), "default", "gpu")
EXACT = Matmul(jnp.dtype(jnp.float32), "highest", "gpu")
SHAPE = {"base_emb_dim": 128, "head_dim": 32, "base_mlp_dim": 256, "max_target_length": 128}


@pytest.mark.parametrize(
    ("length", "channels", "packed", "window"),
    [(512, 64, False, 0), (512, 128, True, 0), (333, 96, True, 100), (512, 64, False, 100)],
)
def test_cudnn_equals_the_reference(length, channels, packed, window):
    *qkv, segments = operands(length, channels)
    rounded, segments = [jnp.asarray(x, jnp.bfloat16) for x in qkv], segments if packed else None
    options, cudnn = AttentionOptions(BFLOAT16, window), kernel("flash")
    assert "__cudnn$fmha" in jax.jit(cudnn, static_argnums=4).lower(*rounded, segments, options).as_text()
    widened = [x.astype(jnp.float32) for x in rounded]
    ours = jax.jit(jax.grad(lambda *qkv: jnp.sin(cudnn(*qkv, segments, options).astype(float)).sum(), (0, 1, 2)))
    exact = jax.grad(
        lambda *qkv: jnp.sin(dot_product.attend(*qkv, segments, AttentionOptions(EXACT, window))).sum(), (0, 1, 2)
    )
    kit.assert_close(ours(*rounded), exact(*widened), 0.03)


@pytest.mark.parametrize(
    "keys", [{"attention": "tokamax"}, {"grouped_matmul": "tokamax"}, {"grouped_matmul": "pallas"}, {}], ids=str
)
def test_a_step_with_experts_is_near_the_float32_one(keys, capsys):
    if "tokamax" in keys.values():
        pytest.importorskip("tokamax")
    # Every token takes both experts, since rounding could tip a choice.
    model = SHAPE | {"head_dim": 64, "decoder_block": "mistral", "num_experts": 2, "num_experts_per_tok": 2}
    exact = kit.job(attention="dot_product", matmul_precision="highest", sparse_matmul=False, **model)
    ours = kit.loss_and_gradients(kit.job(dtype="bfloat16", **model | keys))
    kit.assert_close(ours, kit.loss_and_gradients(exact), 0.06)
    assert "runs instead" not in capsys.readouterr().err


@pytest.mark.parametrize("keys", [{}, {"quantization": "fp8_full"}], ids=str)
def test_every_candidate_of_a_race_is_right(keys):
    model = SHAPE | {"decoder_block": "gpt_oss", "num_experts": 4, "num_experts_per_tok": 2, "sliding_window_size": 128}
    job = kit.job(dtype="bfloat16", **model | keys | {"head_dim": 64, "max_target_length": 2048})
    contests = kernel_choice._contests(job, kernel_choice.open_keys(job))
    faults = {(own.key, name): race.attempt(own, name).fault for own in contests for name in own.names}
    assert {key for key, _ in faults} == {"attention", "grouped_matmul"}
    assert not any(faults.values()), faults


def test_what_cudnn_cannot_do_falls_back_loudly(capsys):
    inputs = *operands(256), AttentionOptions(EXACT, soft_cap=2.0)
    kit.assert_close(output_and_gradients(kernel("flash"), *inputs), output_and_gradients(dot_product.attend, *inputs))
    assert "has no soft cap" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({}, 0.06),
        ({"attention": "sage"}, 0.06),
        ({"quantization": "int8"}, 0.15),
        ({"quantization": "fp8"}, 0.4),
        ({"quantization": "fp8_full"}, 0.4),
        ({"dtype": "float16"}, 0.02),
    ],
    ids=str,
)
def test_a_step_is_near_the_float32_one(keys, error):
    exact = kit.loss_and_gradients(kit.job(attention="dot_product", matmul_precision="highest", **SHAPE))
    kit.assert_close(kit.loss_and_gradients(kit.job(**{"dtype": "bfloat16"} | keys, **SHAPE)), exact, error)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"decoder_block": "mistral", "num_experts": 4, "num_experts_per_tok": 2},
        {"optimizer_memory_host_offload": True, "remat_policy": "minimal_offloaded"},
    ],
    ids=str,
)
def test_a_run_learns_and_resumes(tmp_path, keys):
    keys = keys | SHAPE | {"dtype": "bfloat16", "learning_rate_schedule_steps": 12}
    kit.train(tmp_path, **keys)
    kit.train(tmp_path, steps=12, **keys)
    losses = kit.metric(kit.train(tmp_path, run_name="straight", steps=12, **keys).folder)
    kit.assert_close(kit.metric(tmp_path / "run"), losses, 0.01)
    assert losses[-1][1] < losses[0][1] - 1
