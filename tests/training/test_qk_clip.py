"""QK-clip against its formula: the logits that it measures, and what it does to them."""

from unittest import mock

import jax
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.kernels.attention import AttentionKernel
from MaxText.model.execution import Context
from MaxText.pytrees import flat, nested
from tests import kit
from tests.model.test_parts import DELTA, perturbed
from tests.model.test_sharing_and_sparsity import LATENT

EXHAUSTIVE = pytest.mark.exhaustive
MODELS = {
    "grouped": {"attention_bias": True, "attention_type": "local_sliding", "sliding_window_size": 5},
    "multi-head": {"base_num_kv_heads": 4, "attention_bias": True, "param_scan_axis": 0},
    "fused": {"base_num_kv_heads": 4, "attention_bias": True, "fused_qkv": True},
    "latent": LATENT,
}


def plain_logits(model, params, batch):
    """Returns [layers, heads] of the largest logits, from the operands that each layer gives its kernel."""
    found = []
    attend = AttentionKernel.__call__

    def record(query, key, window):
        key = np.repeat(key, query.shape[2] // key.shape[2], axis=2)
        distance = np.arange(16)[:, None] - np.arange(16)
        segments = batch.segment_ids
        sees = (
            (distance >= 0)
            & (distance < window)
            & (segments[:, :, None] == segments[:, None])
            & (segments[:, None] > 0)
        )
        found.append(np.where(sees, np.einsum("bqhd,bshd->hbqs", query, key), -np.inf).max((1, 2, 3)))

    def watched(kernel, query, key, value, segments, options, *rest):
        jax.debug.callback(record, query, key, options.window or 16, ordered=True)
        return attend(kernel, query, key, value, segments, options, *rest)

    with mock.patch.object(AttentionKernel, "__call__", watched):
        jax.jit(lambda params: model.hidden(params, batch.inputs, Context(batch.positions, batch.segment_ids)))(params)
        jax.effects_barrier()
    return np.array(found)


def one_step(devices=1, **keys):
    """Returns the weights and the metrics after a step."""
    job = kit.job(devices, **{"use_qk_clip": True, "warmup_steps": 0, "sharding_tolerance": 8} | keys)
    state = job.train_step.initial_state(perturbed(job.model))
    batch = jax.device_put(kit.packed_batch(), job.batch_sharding(job.plan.rows))
    state, metrics = job.train_step.jitted()(state, batch)
    return jax.device_get((state.params["params"], metrics))


@pytest.mark.parametrize(
    "name", [name if name == "grouped" else pytest.param(name, marks=EXHAUSTIVE) for name in MODELS]
)
def test_a_step_at_rate_0_brings_each_head_above_the_threshold_down_to_it(name):
    model = kit.job(**MODELS[name]).model
    before = perturbed(model)
    batch = kit.packed_batch()
    logits = plain_logits(model, before, batch)
    threshold = float(np.median(logits[0]))
    keys = {"qk_clip_threshold": threshold, "learning_rate": 0, "opt_type": "sgd", "gradient_accumulation_steps": 2}
    after, metrics = one_step(**MODELS[name], **keys)
    assert metrics["learning/max_logits"] == pytest.approx(logits.max(), rel=1e-5)
    # The second layer's input has changed, so only the first can be held to the threshold.
    kit.assert_close(plain_logits(model, after, batch)[0], np.minimum(logits[0], threshold))

    shrink = np.minimum(threshold / logits, 1)[..., None]  # [layers, heads, 1]
    root = np.sqrt(shrink)
    expected = {
        "grouped": {"query": shrink},
        "multi-head": {"query": root, "key": root},
        "fused": {"qkv_proj": np.stack([root, root, root**0], axis=1)},
        "latent": {"wq_b": np.where(np.arange(12) < 8, root, shrink), "wkv_b": np.where(np.arange(14) < 8, root, 1)},
    }[name]
    axis = model.execution.layer_axis
    wanted = flat(jax.device_get(before))
    for path, value in wanted.items():
        if (module := path.split("/")[-2]) in expected:
            layers = [
                layer * factor for layer, factor in zip(np.moveaxis(value, axis, 0), expected[module], strict=True)
            ]
            wanted[path] = np.stack(layers, axis)
    kit.assert_close(after, nested(wanted))


@EXHAUSTIVE
@pytest.mark.parametrize(
    ("shape", "devices", "mesh"),
    [
        (LATENT | {"mtp_num_layers": 1}, 4, {"ici_sequence_parallelism": 2, "ici_tensor_parallelism": 2}),
        ({}, 2, {"ici_pipeline_parallelism": 2}),
        (DELTA | {"token_mixers": ["attention", "gated_delta_net"], "mtp_num_layers": 1}, 2, {"scan_layers": False}),
    ],
    ids=["sequence", "pipeline", "hybrid"],
)
def test_the_mesh_changes_nothing(shape, devices, mesh):
    keys = shape | {"qk_clip_threshold": 2, "opt_type": "sgd"}
    (alone, metrics), (spread, same_metrics) = one_step(**keys), one_step(devices, **keys, **mesh)
    assert metrics["learning/max_logits"] > 3
    assert same_metrics["learning/max_logits"] == pytest.approx(metrics["learning/max_logits"], rel=1e-4)
    kit.assert_close(spread, alone, 1e-4)


@EXHAUSTIVE
def test_muon_clip_holds_the_logits_down_and_resumes_with_the_same_losses(tmp_path):
    keys = {"opt_type": "muon", "use_qk_clip": True, "learning_rate": 0.05, "steps": 16, "reuse_example_batch": 1}
    keys |= {"learning_rate_schedule_steps": 16, "eval_interval": 8, "eval_steps": 1}
    kit.train(tmp_path, **keys, run_name="free", qk_clip_threshold=1e9)
    kit.train(tmp_path, **keys, run_name="whole", qk_clip_threshold=3)
    kit.train(tmp_path, **keys | {"steps": 7}, qk_clip_threshold=3)
    kit.train(tmp_path, **keys, qk_clip_threshold=3)
    free, whole = (dict(kit.metric(tmp_path / run, "learning/max_logits")) for run in ("free", "whole"))
    assert whole[15] < 1.2 * 3 < free[15] / 2
    assert kit.metric(tmp_path / "run") == kit.metric(tmp_path / "whole")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_qk_norm": True}, "no effect under QK norm"),
        (DELTA | {"token_mixers": ["gated_delta_net"]}, "no attention layer"),
        ({"enable_lora": True}, "query/kernel, which LoRA"),
    ],
)
def test_it_is_refused_where_it_could_change_nothing(keys, message):
    with pytest.raises(Refusal, match=message):
        kit.job(use_qk_clip=True, **keys).train_step  # noqa: B018
