"""Sparse attention, and layers that share: each way of running such a model must give the same numbers."""

import jax
import numpy as np
import pytest

from MaxText.errors import Refusal
from MaxText.model.execution import Context
from MaxText.pytrees import flat
from tests import kit
from tests.model.test_parts import gradients, perturbed, spec_of

INDEXER = {"use_indexer": True, "indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_topk": 3}
LATENT = {"attention_type": "mla", "q_lora_rank": 8, "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
LATENT |= {"v_head_dim": 6, "base_num_kv_heads": 4}
LOCAL_AND_GLOBAL = {"attention_pattern": ["local_sliding", "global"], "sliding_window_size": 5}
PER_LAYER = {"hidden_size_per_layer_input": 4}
MODELS = {
    "sparse": INDEXER | LATENT,
    "shared index": INDEXER | LATENT | {"use_index_share": True, "index_share_pattern": "FS", "mtp_num_layers": 1},
    "sparse windows": INDEXER | LOCAL_AND_GLOBAL | {"attention_sink": True},
    "sparse chunks": INDEXER | {"attention_type": "chunk", "chunk_attn_window_size": 6},
    "shared keys": LOCAL_AND_GLOBAL
    | PER_LAYER
    | {"base_num_decoder_layers": 6, "num_kv_shared_layers": 2, "global_head_dim": 12, "share_kv_projections": True},
    "per-layer embeddings": PER_LAYER,
}
SLOW = pytest.mark.slow
EXHAUSTIVE = pytest.mark.exhaustive
SEQUENCE = {"ici_sequence_parallelism": 2, "ici_tensor_parallelism": 2}


@pytest.mark.parametrize(
    ("name", "devices", "keys"),
    [
        pytest.param("sparse", 4, SEQUENCE | {"gradient_accumulation_steps": 2, "remat_policy": "full"}, marks=SLOW),
        pytest.param("sparse", 2, {"ici_pipeline_parallelism": 2}, marks=EXHAUSTIVE),
        pytest.param(
            "sparse windows",
            2,
            {"ici_sequence_parallelism": 2, "context_parallel_strategy": "ulysses"},
            marks=EXHAUSTIVE,
        ),
        pytest.param("shared index", 4, SEQUENCE | {"scan_layers": False}, marks=EXHAUSTIVE),
        pytest.param("shared keys", 4, SEQUENCE | {"remat_policy": "full"}, marks=EXHAUSTIVE),
        pytest.param("shared keys", 1, {"scan_layers": False}, marks=EXHAUSTIVE),
        pytest.param("per-layer embeddings", 2, {"ici_pipeline_parallelism": 2}, marks=EXHAUSTIVE),
    ],
    ids=str,
)
def test_the_mesh_and_the_schedule_change_no_gradient(name, devices, keys):
    kit.assert_close(gradients(devices, **MODELS[name], **keys), gradients(**MODELS[name]), 1e-4)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=SLOW if name == "sparse windows" else EXHAUSTIVE) for name in MODELS]
)
def test_cached_decoding_gives_the_logits_of_training(name):
    model = kit.job(**MODELS[name]).model
    params = perturbed(model)
    tokens = np.random.default_rng(0).integers(264, size=(1, 16))
    expected = jax.jit(model.logits)(params, tokens, Context(np.arange(16)[None]))
    kit.assert_close(kit.cached_logits(model, params, tokens, prompt=7, block=4), expected, 1e-4)


@SLOW
def test_the_indexer_learns_from_its_own_loss_alone_and_the_model_from_the_other():
    frozen, once, thrice = (
        flat(gradients(**MODELS["sparse"], indexer_loss_scaling_factor=factor)) for factor in (0, 1, 3)
    )
    of_indexer = [name for name in once if "/indexer/" in name]
    assert len(of_indexer) == 5
    assert frozen.keys() == once.keys() - set(of_indexer)
    assert all(once[name].any() for name in of_indexer)
    kit.assert_close({name: thrice[name] / 3 for name in of_indexer}, {name: once[name] for name in of_indexer})
    assert thrice.pop("loss") - frozen["loss"] == pytest.approx(3 * (once["loss"] - frozen.pop("loss")), rel=1e-3)
    kit.assert_close({name: thrice[name] for name in frozen}, frozen)


@EXHAUSTIVE
@pytest.mark.parametrize("keys", [{"remat_policy": "full"}, {"enable_lora": True}], ids=str)
def test_the_gradient_that_the_forward_pass_forms_is_the_slope_of_the_loss(keys):
    """Every key is read, so that no choice flips between the two losses."""
    job = kit.job(**MODELS["sparse"] | keys | {"indexer_topk": 16})
    params = perturbed(job.model)
    batch = kit.packed_batch()

    @jax.jit
    def loss(params):
        return job.model.hidden(params, batch.inputs, Context(batch.positions, batch.segment_ids))[1][
            "indexer_loss"
        ].sum()

    grads = jax.grad(loss)(params)
    assert all(("/indexer/" in name) == bool(grad.any()) for name, grad in flat(grads).items())
    square = sum(np.square(grad).sum() for grad in jax.tree.leaves(grads))
    step = 2e-3 / np.sqrt(square)
    ahead, behind = (loss(jax.tree.map(lambda p, g, size=size: p + size * g, params, grads)) for size in (step, -step))
    assert (ahead - behind) / (2 * step) == pytest.approx(square, rel=1e-2)


@EXHAUSTIVE
def test_the_dense_warm_up_trains_the_indexer_alone_and_its_run_decodes_from_saved_prompts(tmp_path):
    keys = MODELS["sparse"] | {"steps": 12, "indexer_sparse_training": False}
    keys |= {"reuse_example_batch": 1}
    kit.train(tmp_path, **keys)
    losses = [loss for _, loss in kit.metric(tmp_path / "run")]
    divergences = [loss for _, loss in kit.metric(tmp_path / "run", "learning/indexer_loss")]
    assert divergences[-1] < 0.8 * divergences[0]
    assert np.ptp(np.subtract(losses, divergences)) < 1e-4  # The model's own loss stands still.

    saved = {"tokenizer_type": "bytes", "prefill_cache_dir": str(tmp_path / "prompts")}
    first = kit.load(tmp_path / "run", **saved).generate("warp and weft", 4)
    assert kit.load(tmp_path / "run", **saved, load_from_prefill_dir=True).generate("warp and weft", 4) == first


def test_sparse_attention_counts_the_flops_of_the_keys_that_it_reads():
    mixer = spec_of(**INDEXER, indexer_loss_scaling_factor=0).mixers[0]
    read = np.minimum(np.arange(1000) + 0.5, 3).mean()
    assert mixer.cost(32, 1000).mixing_flops == pytest.approx(6 * read * 4 * 16 + 2 * 500 * 2 * 8)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (INDEXER | {"indexer_head_dim": 4}, "rotates as many channels"),
        (LOCAL_AND_GLOBAL | {"num_kv_shared_layers": 1}, "layer 1 borrows from the last global layer"),
        (INDEXER | {"use_index_share": True, "num_kv_shared_layers": 1}, "either their keys and values or an indexer"),
        (LATENT | {"num_kv_shared_layers": 1}, "Switch off num_kv_shared_layers"),
        (PER_LAYER | {"vocab_size_per_layer_input": 9}, "without a per-layer embedding"),
        ({"mlp_activations": ["xielu"], "num_experts": 2}, "routed experts lack"),
        ({"num_kv_shared_layers": 1, "ici_pipeline_parallelism": 2}, "Pipeline stages do not pass on"),
    ],
)
def test_what_cannot_be_combined_is_refused(keys, message):
    with pytest.raises(Refusal, match=message):
        kit.job(keys.get("ici_pipeline_parallelism", 1), **keys)
