"""What can be checked of the GPU's program without one: that it lowers to cuDNN's calls, with the right masks."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

from MaxText import private
from MaxText.data.batch import Batch
from MaxText.parallel.layout import Layout
from tests import kit


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    monkeypatch.setattr(Layout, "platform", "gpu")
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(fused, "check_compute_capability", lambda least: float(least) <= 9)


def cudnn_calls(devices=1, **keys):
    """Those of the training step, forward and backward, each with its settings and its operands' types."""
    job = kit.job(devices, **{"dtype": "bfloat16", "head_dim": 16, "max_target_length": 64} | keys)
    shape, sharding = (job.plan.rows, job.plan.length), job.batch_sharding(job.plan.rows)
    batch = Batch(*(jax.ShapeDtypeStruct(shape, x.dtype, sharding=sharding) for x in Batch.padding(1, 1)))
    text = (
        job.train_step.jitted()
        .trace(job.train_step.abstract_state, batch)
        .lower(lowering_platforms=("cuda",))
        .as_text()
    )
    calls = {"forward": [], "backward": []}
    for name, settings, types in re.findall(r'@__cudnn\$(\w+).*?backend_config = "(.*?)".* : \((.*?)\) ->', text):
        call = json.loads(settings.replace("\\22", '"'))["cudnn_fmha_backend_config"]
        call["operands"] = re.findall(r"tensor<(\w+)>", types)
        calls["backward" if name.endswith("Backward") else "forward"].append(call)
    return calls


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("keys", "rows", "heads"),
    [
        ({}, 8, 4),
        ({"devices": 4, "ici_tensor_parallelism": 2}, 4, 2),
        ({"devices": 4, "ici_sequence_parallelism": 2}, 4, 2),
        ({"devices": 2, "ici_pipeline_parallelism": 2}, 4, 4),
    ],
    ids=str,
)
def test_each_device_gives_cudnn_whole_rows_with_grouped_keys_and_a_mask(keys, rows, heads):
    calls = cudnn_calls(attention_type="local_sliding", sliding_window_size=24, **keys)
    assert calls["forward"]
    assert calls["backward"]
    for call in calls["forward"] + calls["backward"]:
        assert (call["mask_type"], call["sliding_window_length"], call["fmha_scale"]) == ("CAUSAL", 0, 1)
        assert call["operands"][:3] == [f"{rows}x64x{count}x16xbf16" for count in (heads, heads // 2, heads // 2)]
        assert f"{rows}x1x64x64xbf16" in call["operands"]


def test_cudnn_takes_a_window_itself_only_without_a_mask(monkeypatch):
    monkeypatch.setattr(kit, "build_job", functools.partial(kit.build_job, packed=False))
    calls = cudnn_calls(attention_type="local_sliding", sliding_window_size=24, attention_sink=True)
    assert {call["sliding_window_length"] for call in calls["forward"] + calls["backward"]} == {24}
    assert "8x1x64x64xbf16" not in calls["backward"][0]["operands"]


@pytest.mark.smoke
@pytest.mark.parametrize("masked", [True, False])
def test_our_backward_call_is_the_one_that_jax_would_make(masked):
    x = jax.ShapeDtypeStruct((2, 64, 4, 16), jnp.bfloat16)
    settings = {"mask": jnp.tri(64, dtype=bool)[None, None] if masked else None, "causal": True, "window": None}

    def ours(query, key, value, grad):
        attended = private.cudnn_attention(query, key, value, **settings)
        return private.cudnn_attention_grads(query, key, value, *attended, grad, **settings)

    def theirs(query, key, value, grad):
        return jax.vjp(lambda *qkv: private.cudnn_attention(*qkv, **settings)[0], query, key, value)[1](grad)

    def backward_call(function):
        (equation,) = (own for own in jax.make_jaxpr(function)(x, x, x, x).eqns if "bwd" in own.primitive.name)
        return equation.params, [operand.aval for operand in equation.invars]

    assert backward_call(ours) == backward_call(theirs)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize(("policy", "runs"), [("full", 2), ("minimal", 1), ("minimal_offloaded", 1), ("none", 1)])
def test_a_kept_context_is_not_computed_again(policy, runs, devices):
    assert len(cudnn_calls(devices, remat_policy=policy)["forward"]) == runs


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"attn_logits_soft_cap": 30.0}, "has no soft cap"),
        ({"head_dim": 12}, "a multiple of 8"),
    ],
    ids=str,
)
def test_what_cudnn_cannot_do_is_not_given_to_it(keys, reason, capsys):
    assert cudnn_calls(**keys) == {"forward": [], "backward": []}
    assert reason in capsys.readouterr().err
