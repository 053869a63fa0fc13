"""`grow` keeps the function, and leaves every new weight able to learn."""

import jax
import numpy as np
import pytest

from MaxText import pytrees
from MaxText.export.growth.matching import Inexact, ancestors
from MaxText.export.growth.weights import Growth
from MaxText.model.execution import Context
from tests import kit, mishaps
from tests.interop import folders, saved_by_transformers
from tests.mishaps import unbroken
from tests.model.test_options import MLA, build, random_params

__all__ = ["unbroken"]

DEEPER = {"base_num_decoder_layers": 5}
WIDER = {"base_emb_dim": 56}
WIDER_MLP = {"base_mlp_dim": 72}
MORE_HEADS = {"base_num_query_heads": 7, "base_num_kv_heads": 7}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
LARGER = DEEPER | WIDER | WIDER_MLP | MORE_HEADS
ALL = LARGER | EXPERTS
BIASES = {"attention_bias": True, "mlp_bias": True}
DEEPSEEK = {"decoder_block": "deepseek", "base_moe_mlp_dim": 16, "shared_experts": 1, "first_num_dense_layers": 1}
RECURRENT = {
    "token_mixers": ["gated_delta_net", "mamba2", "kda", "gated_conv"],
    "base_num_decoder_layers": 4,
    **{"gdn_num_key_heads": 2, "gdn_num_value_heads": 2, "gdn_key_head_dim": 8, "gdn_value_head_dim": 8},
    **{"mamba_num_heads": 2, "mamba_head_dim": 8, "mamba_state_dim": 8, "mamba_num_groups": 1},
    **{"kda_num_heads": 2, "kda_head_dim": 8},
}
GEMMA4 = {"decoder_block": "gemma4", "sliding_window_size": 4, "attention_pattern": ["local_sliding", "global"]}
BATCH = kit.packed_batch()
CONTEXT = Context(BATCH.positions, BATCH.segment_ids)

CASES = {
    "tied": ({"logits_via_embedding": True}, LARGER | {"base_num_query_heads": 9, "base_num_kv_heads": 3}),
    "layer_norm": (
        BIASES | {"norm_type": "layer", "zero_centered_gamma": True, "trainable_position_size": 16},
        ALL | {"routed_mlp_bias": True, "routed_scaling_factor": 2.5},
    ),
    "gemma": ({"decoder_block": "gemma2", "sliding_window_size": 4, "logits_via_embedding": True}, LARGER),
    "post_norms": ({"norm_position": "post", "use_qk_norm": True}, LARGER),
    "fused": (BIASES | {"fused_qkv": True, "fused_mlp": True, "base_num_kv_heads": 4}, LARGER),
    "sinks": ({"attention_sink": True, "attention_output_gate": True, "parallel_residual": True}, LARGER),
    "latent": (
        MLA | DEEPSEEK | EXPERTS | {"base_num_kv_heads": 4, "routed_bias": True, "mtp_num_layers": 1},
        LARGER | {"base_moe_mlp_dim": 24, "first_num_dense_layers": 2},
    ),
    "to_shared_experts": ({}, DEEPSEEK | EXPERTS | WIDER | {"shared_experts": 4}),
    "beside_shared_experts": ({}, EXPERTS | {"base_shared_mlp_dim": 8, "interleave_moe_layer_step": 2}),
    "ungated": ({"mlp_activations": ["relu2"]}, EXPERTS | WIDER_MLP),
    "latent_experts": (EXPERTS | {"moe_latent_dim": 16}, LARGER),
    "recurrent": (RECURRENT, WIDER | {"base_num_decoder_layers": 8}),
    "separate_norms": (GEMMA4 | EXPERTS | {"base_moe_mlp_dim": 16, "base_shared_mlp_dim": 16}, LARGER),
    "scaled": ({"param_scan_axis": 0}, {"global_parameter_scale": 8, "param_scan_axis": 1}),
    "sparse": ({"use_indexer": True, "indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_topk": 4}, LARGER),
}


def logits_of(model, params):
    """Padding visits no expert, so only the tokens count."""
    return jax.jit(model.logits)(params, BATCH.inputs, CONTEXT) * BATCH.loss_weights[..., None]


def grown(keys, growth):
    """Returns the logits of a random small model, the large model, and its weights."""
    small = build(**keys)
    large = build(**keys | growth)
    params = random_params(small)
    weights = Growth(small, large).weights(pytrees.flat(params).__getitem__, seed=0)
    return logits_of(small, params), large, pytrees.nested(weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=pytest.mark.exhaustive if index > 1 else ()) for index, name in enumerate(CASES)]
)
def test_the_logits_stay(case):
    logits, large, params = grown(*CASES[case])
    kit.assert_close({"logits": logits_of(large, params)}, {"logits": logits}, 2e-5)


@pytest.mark.parametrize(
    ("keys", "growth"),
    [
        ({}, ALL | {"base_num_decoder_layers": 3}),
        *(pytest.param(*CASES[name], marks=pytest.mark.exhaustive) for name in ("layer_norm", "gemma", "tied")),
    ],
)
def test_no_weight_stays_zero_or_a_twin(keys, growth):
    logits, large, params = grown(keys, growth)

    @jax.jit
    def step(params):
        def loss(params):
            logits = logits_of(large, params)
            return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(BATCH.targets, 264)).sum(-1).mean(), logits

        grads, logits = jax.grad(loss, has_aux=True)(params)
        return jax.tree.map(
            lambda weight, grad: weight - 0.01 * grad / (abs(grad).max() + 1e-20), params, grads
        ), logits

    first = pytrees.flat(jax.device_get(params))
    kit.assert_close({"logits": step(params)[1]}, {"logits": logits}, 2e-5)
    for _ in range(4):
        params, _ = step(params)
    for name, weight in pytrees.flat(large.weights).items():
        values = np.asarray(pytrees.flat(params)[name])
        if weight.role == "embedding" or weight.axes[-1:] == ("kv_head_dim",) and weight.role == "vector":
            continue  # Rows of absent tokens do not move, and no key's bias changes a softmax without RoPE.
        assert np.mean(values == first[name]) < 0.02, name
        for axis in range(values.ndim if weight.role != "vector" else 0):
            slices = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
            assert len(np.unique(slices, axis=0)) == len(slices), (name, axis)


def test_new_layers_are_spread_and_copy_a_layer_of_their_kind():
    pattern = {"attention_pattern": ["local_sliding", "global"], "sliding_window_size": 4}
    small, large = (build(base_num_decoder_layers=depth).spec for depth in (3, 6))
    assert ancestors(small, large) == [(0, False), (0, True), (1, False), (1, True), (2, False), (2, True)]
    small, large = (build(base_num_decoder_layers=depth, **pattern).spec for depth in (2, 4))
    assert ancestors(small, large) == [(0, False), (1, False), (0, True), (1, True)]


@pytest.mark.parametrize(
    ("keys", "growth", "cause"),
    [
        ({}, {"base_emb_dim": 16}, "width shrinks"),
        ({}, {"base_num_decoder_layers": 1}, "depth shrinks"),
        ({}, {"base_mlp_dim": 8}, "MLPs shrink"),
        ({}, {"head_dim": 16}, "head dim"),
        ({}, {"rope_max_timescale": 50}, "rope"),
        ({}, {"vocab_size": 300}, "vocab size"),
        ({}, {"mlp_activations": ["gelu", "linear"]}, "activations"),
        ({}, {"base_num_query_heads": 8, "base_num_kv_heads": 1}, "no room"),
        ({}, EXPERTS | {"norm_topk_prob": False}, "norm_topk_prob"),
        ({}, EXPERTS | {"capacity_factor": 1, "sparse_matmul": False}, "capacity_factor"),
        (EXPERTS, {"num_experts": 8}, "number of experts"),
        (EXPERTS, {"num_experts_per_tok": 3}, "top k"),
        ({"use_untrainable_positional_embedding": True}, WIDER, "sinusoidal"),
        ({"norm_type": "layer", "norm_position": "post"}, WIDER, "LayerNorm"),
        ({"use_qk_norm": True, "qk_norm_type": "all_heads"}, MORE_HEADS, "QK norm"),
        ({"num_kv_shared_layers": 1}, DEEPER, "share keys"),
        (RECURRENT, {"kda_num_heads": 4}, "kda differs in its"),
    ],
)
def test_what_cannot_be_exact_is_refused(keys, growth, cause):
    with pytest.raises(Inexact, match=cause):
        ancestors(build(**keys).spec, build(**keys | growth).spec)


def grow(source, folder, exit_code=0, devices=1, **keys):
    folders.run(
        "grow", exit_code, devices, load_parameters_path=source, base_output_directory=folder, run_name="big", **keys
    )
    return folder / "big"


@pytest.mark.slow
def test_a_grown_run_goes_on_with_the_same_loss_and_the_next_batch_and_resumes(unbroken, tmp_path, capsys):
    between = grow(unbroken.checkpoint(2), tmp_path / "first", devices=4, **WIDER)
    big = grow(between, tmp_path, **ALL)
    run = mishaps.Run(tmp_path, unbroken.corpus)
    keys = ALL | {"load_parameters_path": str(big), "load_balance_loss_weight": 0}
    run.train(**keys)
    assert run.metric()[0][1] == pytest.approx(dict(unbroken.metric())[3], rel=1e-5)
    assert run.copy(tmp_path / "resumed", without=[4, 5]).train(**keys).metric() == run.metric()

    again = mishaps.Run(tmp_path / "again", unbroken.corpus).train(**keys, restart_data=True)
    assert again.metric()[0][1] != pytest.approx(run.metric()[0][1], rel=1e-3)
    capsys.readouterr()
    for own, cause in [({}, "Add larger ones"), ({"head_dim": 16}, "head_dim from 8 to 16")]:
        assert not grow(unbroken.path, tmp_path / "refused", 2, **own).exists()
        assert cause in capsys.readouterr().err


def assert_transformers_agrees(source, folder, growth):
    """In float64, since the rounding of float32 alone moves SmolLM2's logits by 1e-4."""
    tokens = [[5, 17, 250, 3, 99, 41, 8, 120]]
    small = folders.export(source, folder / "small", weight_dtype="float32")
    large = folders.export(grow(source, folder, **growth), folder / "large")
    options = {"dtype": "float64", "experts_implementation": "eager"}
    before, after = (np.array(saved_by_transformers.logits(each, tokens, **options)) for each in (small, large))
    np.testing.assert_allclose(after, before, rtol=0, atol=1e-4)


@pytest.mark.peer
@pytest.mark.parametrize("growth", [ALL, pytest.param(LARGER, marks=pytest.mark.exhaustive)])
def test_the_export_gives_the_same_logits_in_transformers(unbroken, tmp_path, growth):
    assert_transformers_agrees(unbroken.path, tmp_path, growth)


@pytest.mark.peer
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "growth",
    [
        {"base_num_decoder_layers": 33, "base_emb_dim": 640, "base_mlp_dim": 1600}
        | {"base_num_query_heads": 16, "base_num_kv_heads": 4},
        {"num_experts": 2, "num_experts_per_tok": 1},
    ],
)
def test_smollm2_grows(tmp_path, growth):
    assert_transformers_agrees("HuggingFaceTB/SmolLM2-135M", tmp_path, growth)


def test_a_size_that_the_first_config_left_to_be_derived_is_stated(tmp_path):
    big = grow(folders.write(tmp_path / "hf"), tmp_path, base_emb_dim=24, base_num_query_heads=4)
    fields = folders.read(folders.export(big, tmp_path / "large") / "config.json")
    assert (fields["hidden_size"], fields["head_dim"], fields["num_key_value_heads"]) == (24, 8, 2)
