"""What `transformers` cannot vouch for, or not without being installed: options against their formulas."""

import math

import jax
import numpy as np
import pytest

from MaxText import console, pyconfig
from MaxText.errors import Refusal
from MaxText.model import cost
from MaxText.model.architecture import build_spec
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.pyconfig.config import SECTIONS
from MaxText.pytrees import flat
from MaxText.store.implied_keys import with_vocabulary
from tests import kit

MLA = {"attention_type": "mla", "q_lora_rank": 12, "kv_lora_rank": 16, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
MOE = {"num_experts": 8, "num_experts_per_tok": 2}
GEMMA2 = {"decoder_block": "gemma2", "sliding_window_size": 3, "base_num_decoder_layers": 1}
POSITIONS = np.arange(16)[None]
INPUTS = np.random.default_rng(0).integers(259, size=(1, 16))


def build(**keys):
    return build_model(kit.config(**keys), jax.devices()[:1])


def preset(name, **keys):
    config = pyconfig.load(pyconfig.Request(overrides={"model_name": name} | keys))
    return build_model(with_vocabulary(config), jax.devices()[:1])


def random_params(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(0.02, 0.25, leaf.shape).astype(np.float32), model.abstract_params())


def by_formula(params, parallel=False, shared_norm=False, sinusoids=False, window=16, cap=0.0, post_norms=False):
    """Returns the logits of one layer that has a single head, and no rotary positions."""
    weights = {path.removeprefix("decoder/"): leaf.astype(np.float64).squeeze() for path, leaf in flat(params).items()}

    def norm(x, name):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}/scale"]

    def capped(x):
        return cap * np.tanh(x / cap) if cap else x

    x = weights["token_embedder/embedding"][INPUTS[0]]
    if sinusoids:
        angles = np.outer(POSITIONS, 10_000.0 ** (-np.arange(16) / 15))
        x = x + np.hstack([np.sin(angles), np.cos(angles)])
    normed = norm(x, "layers/pre_self_attention_layer_norm")
    query, key, value = (normed @ weights[f"layers/self_attention/{name}/kernel"] for name in ("query", "key", "value"))
    odds = np.exp(capped(query @ key.T)) * (np.tri(16) - np.tri(16, k=-window))
    branch = odds / odds.sum(1, keepdims=True) @ value @ weights["layers/self_attention/out/kernel"]
    h = x + (norm(branch, "layers/post_self_attention_norm") if post_norms else branch)
    if not shared_norm:
        normed = norm(x if parallel else h, "layers/post_self_attention_layer_norm")
    branch = np.maximum(normed @ weights["layers/mlp/wi/kernel"], 0) @ weights["layers/mlp/wo/kernel"]
    y = h + (norm(branch, "layers/post_ffw_norm") if post_norms else branch)
    return capped(norm(y, "decoder_norm") @ weights["logits_dense/kernel"])


@pytest.mark.parametrize(
    ("keys", "formula"),
    [
        ({"decoder_block": "default"}, {"shared_norm": True}),
        ({"decoder_block": "default", "parallel_residual": False}, {}),
        (
            {"parallel_residual": True, "use_untrainable_positional_embedding": True},
            {"parallel": True, "sinusoids": True},
        ),
        (
            {"attention_type": "local_sliding", "sliding_window_size": 3, "attn_logits_soft_cap": 0.5}
            | {"final_logits_soft_cap": 0.5, "use_post_attn_norm": True, "use_post_ffw_norm": True},
            {"window": 3, "cap": 0.5, "post_norms": True},
        ),
    ],
    ids=["default", "sequential", "parallel", "window"],
)
def test_a_block_follows_the_formula(keys, formula):
    one_head = {"base_num_query_heads": 1, "base_num_kv_heads": 1, "base_num_decoder_layers": 1}
    model = build(**one_head, mlp_activations=["relu"], use_rope=False, **keys)
    params = random_params(model)
    kit.assert_close(jax.jit(model.logits)(params, INPUTS, Context(POSITIONS))[0], by_formula(params, **formula))


CHANGES = [
    ({}, {"decoder_block": "gpt2", "global_parameter_scale": 2, "base_emb_dim": 16, "base_num_query_heads": 2}),
    ({}, {"base_num_kv_heads": 1, "base_mlp_dim": 8, "base_num_decoder_layers": 3, "head_dim": 4, "vocab_size": 9}),
    ({}, {"make_vocab_size_divisible_by": 128, "mlp_activations": ["relu"], "normalization_layer_epsilon": 0.1}),
    ({}, {"norm_type": "layer", "zero_centered_gamma": True, "parallel_residual": True, "fold_query_scale": False}),
    (
        {},
        {
            "zero_init_output_projections": True,
            "init_method_std": 0.1,
            "dropout_rate": 0.1,
            "attention_dropout_rate": 0.1,
            "logits_via_embedding": True,
        },
    ),
    ({}, {"fused_mlp": True, "attention_type": "mla", "attn_logits_soft_cap": 2, "final_logits_soft_cap": 2}),
    ({}, {"use_post_attn_norm": True, "use_post_ffw_norm": True, "use_qk_norm": True, "attention_bias": True}),
    ({}, {"mlp_bias": True, "mtp_num_layers": 1, "use_untrainable_positional_embedding": True, "use_rope": False}),
    ({}, {"trainable_position_size": 16, "rope_type": "yarn", "rope_min_timescale": 2, "rope_max_timescale": 99}),
    ({}, {"partial_rotary_factor": 0.5, "rope_linear_scaling_factor": 2, "num_experts": 2}),
    ({"logits_via_embedding": True}, {"normalize_embedding_logits": False}),
    ({"base_num_kv_heads": 4}, {"fused_qkv": True}),
    ({"mtp_num_layers": 1}, {"mtp_loss_scaling_factor": 1}),
    (GEMMA2, {"sliding_window_size": 4}),
    (MLA, {"q_lora_rank": 0, "kv_lora_rank": 8, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 2}),
    ({}, {"global_head_dim": 4, "global_num_kv_heads": 1, "share_kv_projections": True, "num_kv_shared_layers": 1}),
    ({}, {"use_value_norm": True, "clip_qkv": 2, "hidden_size_per_layer_input": 4, "use_indexer": True}),
    ({"num_kv_shared_layers": 1}, {"use_double_wide_mlp": True}),
    ({"hidden_size_per_layer_input": 4}, {"vocab_size_per_layer_input": 300}),
    ({"temperature_tuning": True}, {"temperature_tuning_layers": "all"}),
    ({"use_indexer": True}, {"indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_topk": 2, "use_index_share": True}),
    ({"use_indexer": True}, {"indexer_loss_scaling_factor": 2, "indexer_sparse_training": False}),
    ({"use_indexer": True, "use_index_share": True}, {"index_share_pattern": "F", "indexer_rope_interleave": True}),
    (
        GEMMA2 | {"decoder_block": "gemma4", "base_num_decoder_layers": 6},
        {"global_rope_proportion": 0.5, "local_rope_proportion": 0.5},
    ),
    ({"rope_type": "llama3.1"}, {"llama3_rope_factor": 2, "llama3_rope_low_freq_factor": 0.5}),
    ({"rope_type": "llama3.1"}, {"llama3_rope_high_freq_factor": 8, "llama3_rope_original_seq_len": 64}),
    ({"rope_type": "yarn"}, {"original_seq_len": 64, "rope_theta": 99, "rope_factor": 2, "mscale": 0.5}),
    ({"rope_type": "yarn"}, {"beta_fast": 4, "beta_slow": 8}),
    (MOE, {"num_experts_per_tok": 1, "sparse_matmul": False, "capacity_factor": 1}),
    (MOE, {"load_balance_loss_weight": 0, "first_num_dense_layers": 1, "routed_scaling_factor": 2}),
    (MOE, {"routed_score_func": "sigmoid", "routed_bias": True, "norm_topk_prob": False}),
    (MOE, {"use_random_routing": True}),
    (MOE | {"decoder_block": "deepseek"}, {"base_moe_mlp_dim": 8, "shared_experts": 2}),
    (MOE | {"routed_bias": True}, {"routed_bias_update_rate": 0.1}),
    (MOE | {"n_routing_groups": 4, "topk_routing_group": 2}, {"n_routing_groups": 2, "topk_routing_group": 1}),
    ({}, {"mlp_activations_limit": 2, "norm_position": "post", "scale_embeddings": True, "query_pre_attn_scalar": 3}),
    ({}, {"attention_sink": True, "attention_output_gate": True, "attention_output_bias": True}),
    ({}, {"nope_layer_interval": 2, "nope_layers": [0]}),
    ({"use_qk_norm": True}, {"qk_norm_type": "weightless"}),
    ({"use_rope": False}, {"temperature_tuning": True}),
    (
        {"use_rope": False, "temperature_tuning": True},
        {"temperature_tuning_scale": 1, "temperature_tuning_interval": 4},
    ),
    (GEMMA2, {"attention_pattern": ["global", "local_sliding"], "local_rope_max_timescale": 50}),
    ({"attention_type": "chunk", "chunk_attn_window_size": 4}, {"chunk_attn_window_size": 8}),
    ({"decoder_block": "qwen3_next"}, {"inhomogeneous_layer_cycle_interval": 2, "gdn_num_key_heads": 2}),
    ({"decoder_block": "qwen3_next"}, {"gdn_num_value_heads": 16, "gdn_key_head_dim": 2, "gdn_value_head_dim": 2}),
    ({"decoder_block": "qwen3_next"}, {"gdn_conv_kernel_dim": 2, "gdn_chunk_size": 2}),
    ({"decoder_block": "qwen3_next"}, {"gdn_negative_eigenvalues": True, "gdn_norm_epsilon": 0.1}),
    ({}, {"embedding_multiplier": 2, "residual_multiplier": 2, "logits_scaling": 2, "single_branch_layers": True}),
    ({"token_mixers": ["kda"]}, {"kda_num_heads": 2, "kda_head_dim": 4, "kda_conv_kernel_dim": 2}),
    ({"token_mixers": ["mamba2"]}, {"mamba_num_heads": 16, "mamba_head_dim": 4, "mamba_num_groups": 2}),
    ({"token_mixers": ["mamba2"]}, {"mamba_state_dim": 4, "mamba_conv_kernel_dim": 2, "mamba_conv_bias": False}),
    ({"token_mixers": ["mamba2"]}, {"mamba_proj_bias": True, "mamba_time_step_limit": [0.1]}),
    ({"token_mixers": ["gated_conv"]}, {"gated_conv_kernel_dim": 2, "gated_conv_bias": True}),
    (MOE, {"moe_latent_dim": 8}),
    ({"rope_type": "yarn"}, {"rope_truncate": False, "rope_interleave": False}),
    (
        {"rope_type": "longrope", "longrope_short_factor": [1] * 4, "longrope_long_factor": [1] * 4},
        {"longrope_short_factor": [2] * 4, "longrope_long_factor": [2] * 4},
    ),
    (MOE, {"interleave_moe_layer_step": 2, "mlp_only_layers": [1], "base_shared_mlp_dim": 8}),
    (MOE, {"routed_mlp_bias": True, "routed_weight_on_input": True, "router_logit_bias": True}),
    (MOE | {"decoder_block": "deepseek"}, {"shared_expert_gate": True}),
]


def test_every_key_changes_the_specification():
    tiny = kit.config()

    def spec(keys):
        config = tiny.replace(**keys)
        return build_spec(config)

    for base, changes in CHANGES:
        before = spec(base)
        for key, value in changes.items():
            assert spec(base | {key: value}) != before, key
    owned = {key for name in ("model", "positions", "experts") for key in SECTIONS[name].model_fields}
    assert owned - {key for _, changes in CHANGES for key in changes} == {
        "megablox",
        "param_scan_axis",
        "use_iota_embed",
        "token_mixers",
    }


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"rope_theta": 5e5}, "rope_theta has no effect without rope_type=yarn"),
        ({"decoder_block": "gpt2", "rope_type": "yarn"}, "rope_type has no effect without rotary positions"),
        ({"kv_lora_rank": 8}, "kv_lora_rank has no effect without attention_type=mla"),
        ({"opt_type": "sgd", "adam_weight_decay": 0.2}, "adam_weight_decay has no effect under this opt_type"),
        ({"capacity_factor": 2}, "capacity_factor has no effect with num_experts=1"),
        (MOE | {"shared_experts": 2}, "shared_experts has no effect without decoder_block=deepseek"),
        pytest.param(MOE | {"quantization": "int8"}, "does not reach the routed experts", marks=pytest.mark.peer),
    ],
)
def test_a_key_that_cannot_apply_is_announced(keys, warning, capsys, monkeypatch):
    monkeypatch.setattr(console, "_said", set())
    kit.job(**keys)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sliding_window_size": 4}, "Set attention_type=local_sliding"),
        ({"decoder_block": "gemma2"}, "sliding_window_size=0"),
        (MLA | {"use_qk_norm": True}, "its own projections and norms"),
        ({"use_qk_norm": True, "fold_query_scale": True}, "at run time"),
        ({"partial_rotary_factor": 0.4}, "of a head of 8 is 3"),
        (MOE | {"num_experts_per_tok": 9}, "more than num_experts=8"),
        (MOE | {"first_num_dense_layers": 2}, "leaves none"),
        ({"base_num_kv_heads": 3}, "base_num_kv_heads=3 does not divide .*=4"),
        (MOE | {"n_routing_groups": 3}, "does not divide"),
        (MOE | {"n_routing_groups": 8, "topk_routing_group": 1}, "between 2"),
        ({"vocab_size": -1}, "none is named"),
    ],
)
def test_contradictions_are_refused(keys, message):
    with pytest.raises(Refusal, match=message):
        build(**keys)


def test_positions_past_a_learned_table_are_refused():
    job = kit.job(trainable_position_size=15)
    for attempt in (job.lower, lambda: job.model.check_length(16)):
        with pytest.raises(Refusal, match="16 tokens does not fit trainable_position_size=15"):
            attempt()


def test_padding_of_the_vocabulary_gets_no_probability():
    model = build(vocab_size=259, make_vocab_size_divisible_by=64)
    params = random_params(model)
    assert model.head_kernel(params).shape == (32, 320)

    @jax.jit
    def run(params):
        hidden = model.hidden(params, INPUTS, Context(POSITIONS))[0]
        kernel = model.head_kernel(params)
        return model.head.logits(hidden, kernel), model.head.token_losses(hidden, kernel, INPUTS, np.ones(INPUTS.shape))

    logits, losses = jax.device_get(run(params))
    assert logits.shape == (1, 16, 259)
    kit.assert_close(losses[0], np.log(np.exp(logits[0]).sum(1)) - logits[0, POSITIONS[0], INPUTS[0]])


def test_attention_dropout_acts_only_in_training():
    model = build(attention_dropout_rate=0.5, base_num_decoder_layers=1)
    params = random_params(model)
    logits = jax.jit(model.logits)
    plain = jax.jit(build(base_num_decoder_layers=1).logits)(params, INPUTS, Context(POSITIONS))
    kit.assert_close(logits(params, INPUTS, Context(POSITIONS)), plain)
    assert np.abs(logits(params, INPUTS, Context(POSITIONS, None, jax.random.key(0))) - plain).max() > 0.01


def test_initial_deviations_of_nemo_and_of_experts():
    def deviations(**keys):
        return {path: weight.init.scale for path, weight in flat(build(**keys).weights).items()}

    for path, scale in deviations(decoder_block="gpt3", init_method_std=0.02, trainable_position_size=16).items():
        last = path.endswith(("out/kernel", "wo/kernel"))
        assert scale == pytest.approx(0 if path.endswith(("bias", "scale")) else 0.01 if last else 0.02), path
    experts = deviations(**MOE)
    assert [experts[f"decoder/layers/MoeBlock_0/{name}"] for name in ("wi_0", "wo")] == [32**-0.5, 48**-0.5]


@pytest.mark.parametrize(
    "keys",
    [
        MLA | MOE | {"rope_type": "yarn", "sliding_window_size": 5, "v_head_dim": 10, "first_num_dense_layers": 1},
        GEMMA2 | {"trainable_position_size": 16, "use_qk_norm": True, "attn_logits_soft_cap": 1},
    ],
    ids=["mla", "gemma2"],
)
def test_cached_decoding_equals_the_whole_pass(keys):
    model = build(**keys)
    params = random_params(model)

    whole = jax.jit(model.logits)(params, INPUTS, Context(POSITIONS))
    kit.assert_close(kit.cached_logits(model, params, INPUTS, 7), whole)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("nemo-gpt-126m", 125_262_336),
        ("nemo-gpt-5b", 5_047_558_144),
        ("nemo-gpt-7b", 5_215_580_160),
        ("nemo-gpt-20b", 20_256_509_952),
        ("nemo-gpt-40b", 39_088_701_440),
        ("nemo-gpt-175b", 174_604_836_864),
        ("luna-100m", 109_513_728),
        ("gpt2", 124_439_808),
        ("pythia-160m", 162_322_944),
        ("mixtral-8x7b", 46_702_792_704),
        ("gemma2-9b", 9_241_705_984),
        ("llama3.1-405b", 405_853_388_800),
        ("deepseek2-16b", 15_706_484_224),
        ("qwen2.5-7b", 7_615_616_512),
        ("qwen3-235b-a22b", 235_093_634_560),
        ("gemma3-27b", 27_009_346_304),
        ("kimi-linear-48b-a3b", 49_122_681_728),
        ("gpt-oss-120b", 116_829_156_672),
    ],
)
def test_published_parameter_counts(name, count):
    assert preset(name).parameter_count == count


def test_every_preset_builds_without_an_idle_key(capsys, monkeypatch):
    monkeypatch.setattr(console, "_said", set())
    for path in (kit.ROOT / "configs" / "models").glob("*.yml"):
        assert preset(path.stem, tokenizer_type="bytes").abstract_params()
    assert "no effect" not in capsys.readouterr().err
    assert preset("spicee-small", tokenizer_type="bytes").spec.vocab_size == 258


def test_flops_count_the_weights_that_a_token_meets():
    model = preset("deepseek3-671b", mtp_num_layers=1)
    met = sum(
        math.prod(weight.stored_shape) * (8 / 256 if "exp" in weight.axes else 1)
        for path, weight in flat(model.weights).items()
        if len(weight.shape) > 1 and "token_embedder" not in path
    )
    assert cost.weight_flops(model.spec) == 6 * (met + 7168 * 129280)  # The head runs twice.
    assert cost.attention_flops(model.spec, 4096) == 6 * 62 * 2048 * 128 * (192 + 128)


def test_weights_split_over_tensor_and_tensor_sequence_get_their_gradients_in_order():
    narrow = {"base_mlp_dim": 16}  # Small weights tempt the partitioner into the faulty plan.
    split = kit.job(4, ici_tensor_parallelism=2, ici_tensor_sequence_parallelism=2, sharding_tolerance=1, **narrow)
    kit.assert_close(kit.loss_and_gradients(split), kit.loss_and_gradients(kit.job(**narrow)))
