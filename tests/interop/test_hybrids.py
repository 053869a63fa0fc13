"""The families with recurrent or convolving layers, and Granite, against `transformers`."""

import json

import jax
import numpy as np
import pytest

from MaxText import pytrees
from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_files, hf_weights
from MaxText.interop.hf_links import gains_and_offsets
from MaxText.model.execution import Context
from tests import kit
from tests.interop import test_peft
from tests.interop.test_against_transformers import (
    TOKENS,
    YARN,
    cached_logits,
    export,
    our_logits,
    our_model,
    their_logits,
    their_model,
)
from tests.interop.test_families import BASE, DELTA, FULL, LINEAR, ROUTED, depth, perturbed

pytestmark = pytest.mark.peer

MROPE = {"rope_type": "default", "rope_theta": 700.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
GRANITE = BASE | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.7}
GRANITE |= {"attention_multiplier": 0.3}
GRANITE_MAMBA = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 5, "shared_intermediate_size": 28}
NEMOTRON = BASE | {"mamba_num_heads": 6, "mamba_head_dim": 7, "n_groups": 2, "ssm_state_size": 5, "chunk_size": 16}
NEMOTRON |= {"n_routed_experts": 6, "moe_intermediate_size": 20, "moe_shared_expert_intermediate_size": 28}
KIMI = BASE | {"num_key_value_heads": 6, "kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 3}
KIMI |= {"v_head_dim": 12, "linear_num_heads": 3, "linear_head_dim": 7, "moe_intermediate_size": 20}
KIMI |= {"num_local_experts": 6, "num_experts_per_tok": 2}
MODELS = {
    "nemotron_h": NEMOTRON | {"hybrid_override_pattern": "ME*-", "routed_scaling_factor": 1.7},
    "kimi_linear": KIMI | depth(3) | {"layer_types": [LINEAR, FULL, LINEAR]},
    "qwen3_5_text": BASE | DELTA | {"full_attention_interval": 2, "rope_parameters": MROPE},
    "qwen3_5_moe_text": BASE | DELTA | ROUTED | {"layer_types": [FULL, LINEAR], "tie_word_embeddings": True},
    "olmo_hybrid": BASE | {"linear_num_key_heads": 3, "linear_conv_kernel_dim": 3},
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granitemoehybrid": GRANITE | GRANITE_MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 5},
    "lfm2": BASE | depth(3) | {"full_attn_idxs": [1], "block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3},
}
VARIANTS = {
    "nemotron_h latent": NEMOTRON
    | {"hybrid_override_pattern": "EMEMM-", "moe_latent_size": 20, "n_group": 3, "topk_group": 2}
    | {"mlp_hidden_act": "gelu", "mlp_bias": True, "use_bias": True, "use_conv_bias": False, "conv_kernel": 2}
    | {"time_step_limit": [0.005, 0.05], "norm_topk_prob": False, "tie_word_embeddings": True},
    "kimi_linear listed": KIMI
    | depth(4)
    | {"linear_attn_config": {"full_attn_layers": [1], "kda_layers": [2, 3, 4], "head_dim": 5, "num_heads": 2}}
    | {"mlp_layer_types": ["sparse", "dense", "sparse", "sparse"], "q_lora_rank": 11, "attention_bias": True}
    | {"n_group": 3, "topk_group": 2, "n_shared_experts": 2, "linear_conv_kernel_dim": 1, "norm_topk_prob": False},
    # With the usual epsilon, PyTorch's own gradients for this model move by 9e-5 when its weights move by 1e-7.
    "qwen3_5_text scaled": BASE
    | {"rms_norm_eps": 1e-3}
    | DELTA
    | depth(5)
    | {"rope_parameters": MROPE | YARN | {"mrope_interleaved": True}, "attention_bias": True},
    "olmo_hybrid unrotated": BASE
    | DELTA
    | depth(3)
    | {"rope_parameters": {"rope_theta": None}, "linear_allow_neg_eigval": False, "attention_bias": True}
    | {"layer_types": [FULL, LINEAR, FULL], "rms_norm_eps": 1e-3, "tie_word_embeddings": True},
    "granitemoehybrid dense": GRANITE
    | GRANITE_MAMBA
    | {"layer_types": [FULL, LINEAR], "num_local_experts": 0, "position_embedding_type": "rope"}
    | {"mamba_n_groups": 1, "mamba_proj_bias": True, "mamba_expand": 4, "tie_word_embeddings": True},
    "granitemoehybrid recurrent": GRANITE | GRANITE_MAMBA | {"num_local_experts": 3, "attention_bias": True},
    "granitemoehybrid attending": GRANITE
    | GRANITE_MAMBA
    | {"layer_types": [FULL, FULL], "num_local_experts": 0, "hidden_act": "gelu", "attention_multiplier": 2.0},
    "lfm2 biased": BASE
    | {"layer_types": ["conv", FULL], "conv_bias": True, "conv_L_cache": 5, "block_auto_adjust_ff_dim": False}
    | {"tie_word_embeddings": False, "rope_parameters": YARN},
}
IN_CI = ("nemotron_h", "kimi_linear", "olmo_hybrid")


def cases(names, in_ci=()):
    return [name if name in in_ci else pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


def random_model(name, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name.split()[0], **json.loads(json.dumps((MODELS | VARIANTS)[name])))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter, tensor in model.state_dict().items():
        if parameter.endswith("A_log"):  # Some heads then remember a whole document.
            tensor.copy_(torch.linspace(-4, 2.5, tensor.numel()).reshape(tensor.shape))
    return perturbed(model, folder)


def logits_of(model, tokens=TOKENS):
    """A model without attention cannot make a cache."""
    model.config.use_cache = False
    return their_logits(model, tokens)


def assert_same_gradients(theirs, source, model, params):
    """One row of ours packs three documents and padding, which `transformers` takes one at a time."""
    import torch

    lengths = [37, 2, 101]
    tokens = TOKENS.reshape(1, -1)
    segments = np.repeat([1, 2, 3, 0], [*lengths, 4])[None]
    positions = np.concatenate([np.arange(length) for length in [*lengths, 4]])[None]
    weights = np.random.default_rng(1).normal(size=(1, sum(lengths), 101)).astype(np.float32)

    def loss(params):
        return (
            model.logits(params, np.pad(tokens, [(0, 0), (0, 4)]), Context(positions, segments))[:, :-4] * weights
        ).sum()

    documents = torch.tensor(tokens).split(lengths, dim=1)
    logits = torch.cat([theirs(document, use_cache=False).logits for document in documents], dim=1)
    (logits * torch.tensor(weights)).sum().backward()
    expected = {name: value.grad.numpy() for name, value in theirs.named_parameters() if value.grad is not None}

    # Converting a weight divides it by its gain, which multiplies its gradient.
    config = hf_config.read(hf_files.Source(str(source)).config)
    gains, _ = gains_and_offsets(model, config)
    gradients = pytrees.flat(jax.jit(jax.grad(loss))(params))
    gradients = pytrees.nested({name: value * gains.get(name, 1) ** 2 for name, value in gradients.items()})
    kit.assert_close(dict(hf_weights.some_tensors(gradients, model, config, set(expected))), expected, 1e-4)


@pytest.mark.parametrize("name", cases(MODELS | VARIANTS, IN_CI))
def test_logits_gradients_cached_decoding_and_export(name, tmp_path, capsys):
    theirs = random_model(name, tmp_path / "theirs")
    expected = logits_of(theirs)
    model, params = our_model(tmp_path / "theirs")
    output = capsys.readouterr()
    assert "no effect" not in output.out + output.err
    assert "unlike" not in output.out + output.err
    kit.assert_close(our_logits(model, params), expected, 1e-4)
    kit.assert_close(cached_logits(model, params, TOKENS[:1]), expected[:1], 1e-4)
    assert_same_gradients(theirs, tmp_path / "theirs", model, params)

    exported = their_model(export(tmp_path / "theirs", tmp_path / "ours"))
    assert type(exported) is type(theirs)
    kit.assert_close(logits_of(exported), expected, 1e-4)
    assert exported.config.max_position_embeddings == theirs.config.max_position_embeddings
    sections = [
        (getattr(each.config, "rope_parameters", None) or {}).get("mrope_section") for each in (exported, theirs)
    ]
    assert sections[0] == sections[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["nemotron_h", "kimi_linear", "qwen3_5_moe_text", "olmo_hybrid", "granitemoehybrid"])
def test_tensors_load_as_the_class_has_them_and_leave_as_its_published_files_do(name, tmp_path):
    theirs = random_model(name, tmp_path / "published")
    theirs.save_pretrained(tmp_path / "class", save_original_format=False)
    kit.assert_close(our_model(tmp_path / "class")[1], our_model(tmp_path / "published")[1], 0)
    published = {
        "nemotron_h": {"backbone.layers.1.mixer.experts.5.up_proj.weight", "backbone.embeddings.weight"},
        "kimi_linear": {
            "model.layers.0.mlp.gate_proj.weight",
            "model.layers.0.self_attn.A_log",
            "model.layers.0.self_attn.k_conv1d.weight",
            "model.layers.1.block_sparse_moe.experts.5.w3.weight",
        },
        "qwen3_5_moe_text": {"model.layers.0.mlp.experts.gate_up_proj"},
        "olmo_hybrid": {"model.layers.0.linear_attn.v_conv1d.weight"},
        "granitemoehybrid": {"model.layers.0.block_sparse_moe.router.layer.weight"},
    }
    assert published[name] <= set(hf_files.Source(str(export(tmp_path / "class", tmp_path / "ours"))).tensors().names)


@pytest.mark.parametrize("name", cases([*MODELS, "nemotron_h latent"]))
def test_adapters_pass_to_peft_and_back(name, tmp_path):
    base = random_model(name, tmp_path / "base")
    run = test_peft.tune(tmp_path, tmp_path / "base", lora_rank=3, lora_alpha=5)
    ours = kit.load(run).logits(TOKENS)
    assert np.abs(ours - logits_of(base)).max() > 0.05 * np.abs(ours).max()
    adapter = test_peft.export(run, tmp_path / "adapter", "export_adapter=true")
    adapted = test_peft.in_peft(adapter)
    test_peft.assert_same(logits_of(adapted), ours)
    adapted.save_pretrained(tmp_path / "from_peft")
    test_peft.assert_same(kit.load(tmp_path / "from_peft", **test_peft.EXACT).logits(TOKENS), ours)


@pytest.mark.exhaustive
def test_an_adapter_that_peft_would_refuse_is_not_exported(tmp_path, capsys):
    random_model("nemotron_h", tmp_path / "base")
    run = test_peft.tune(tmp_path, tmp_path / "base", lora_module_path="mamba/out", steps=1)
    with pytest.raises(AssertionError):
        test_peft.export(run, tmp_path / "adapter", "export_adapter=true")
    assert "PEFT takes no adapter for mixer.out_proj" in capsys.readouterr().err


OLDER_KIMI = {"full_attn_layers": [2], "kda_layers": [1, 3], "head_dim": 6, "short_conv_kernel_size": 2}


@pytest.mark.parametrize(
    "fields",
    [
        *({"model_type": kind} for kind in MODELS),
        {
            "model_type": "nemotron_h",
            "hybrid_override_pattern": "M*-",
            "mamba_n_groups": 4,
            "mamba_dt_limit": [0.1, 2.0],
        },
        {"model_type": "nemotron_h", "layers_block_type": ["mamba", "moe"], "num_local_experts": 3},
        {"model_type": "kimi_linear", "num_hidden_layers": 3, "linear_attn_config": OLDER_KIMI, "num_experts": 12}
        | {"num_experts_per_token": 3, "moe_renormalize": False, "first_k_dense_replace": 2, "num_shared_experts": 2},
        {"model_type": "granitemoehybrid", "num_hidden_layers": 2, "layers_block_type": ["attention", "mamba"]},
        {"model_type": "olmo_hybrid", "num_hidden_layers": 3, "rope_theta": None, "linear_key_head_dim": 10},
        {"model_type": "lfm2", "block_ff_dim": 999, "tie_embedding": False, "full_attn_idxs": [], "rope_theta": 50.0},
    ],
    ids=lambda fields: f"{fields['model_type']}-{len(fields)}",
)
def test_absent_fields_and_older_spellings_mean_what_they_do_in_transformers(fields):
    import transformers

    completed = json.loads(transformers.AutoConfig.for_model(**fields).to_json_string(use_diff=False))
    assert hf_config.read(fields).spec == hf_config.read(completed).spec


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("nemotron_h", "mamba_hidden_act", "relu"),
        ("nemotron_h", "hybrid_override_pattern", "MX"),
        ("nemotron_h", "time_step_limit", [1, "none"]),
        ("granitemoehybrid", "hidden_act", "gelu"),
        ("granitemoehybrid", "mamba_d_head", 3),
        ("granite", "attention_multiplier", 0),
        ("kimi_linear", "mla_use_nope", False),
        ("kimi_linear", "linear_attn_config", OLDER_KIMI),
        ("olmo_hybrid", "layer_types", [LINEAR] * 32),
        ("qwen3_5_text", "hidden_act", "gelu"),
        ("lfm2", "layer_types", ["sliding_attention"] * 32),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_is_not_computed_is_refused_by_name(kind, field, value):
    with pytest.raises(Refusal, match=f"config.json has {field}="):
        hf_config.read({"model_type": kind, field: value})


MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 8, "mamba_num_groups": 2, "mamba_state_dim": 6}
OWN_DELTA = {"gdn_num_key_heads": 2, "gdn_num_value_heads": 4, "gdn_key_head_dim": 12, "gdn_value_head_dim": 6}
OWN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
OWN_KIMI = {"attention_type": "mla", "kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}
OWN_KIMI |= {"decoder_block": "kimi_linear", "kda_num_heads": 2, "kda_head_dim": 6, "base_num_kv_heads": 4}
ALTERNATING = {"inhomogeneous_layer_cycle_interval": 2}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("keys", "architecture"),
    [
        ({"embedding_multiplier": 3, "logits_scaling": 2}, "Llama"),
        ({"residual_multiplier": 0.3, "scale_embeddings": True, "logits_via_embedding": True}, "Granite"),
        ({"token_mixers": ["mamba2", "attention"], "mamba_time_step_limit": [0.02]} | MAMBA, "GraniteMoeHybrid"),
        ({"decoder_block": "nemotron_h", "mlp_activations": ["relu2"]} | MAMBA | OWN_EXPERTS, "NemotronH"),
        (OWN_KIMI | ALTERNATING | OWN_EXPERTS, "KimiLinear"),
        ({"decoder_block": "olmo_hybrid", "use_rope": False} | ALTERNATING | OWN_DELTA, "OlmoHybrid"),
        ({"decoder_block": "qwen3_5"} | ALTERNATING | OWN_DELTA | OWN_EXPERTS, "Qwen3_5Moe"),
        ({"decoder_block": "lfm2"} | ALTERNATING, "Lfm2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_export_of_a_hybrid_of_our_own(keys, architecture, tmp_path):
    kit.train(tmp_path, steps=2, learning_rate=0.05, **keys)
    theirs = their_model(export(tmp_path / "run", tmp_path / "out"))
    assert type(theirs).__name__ == f"{architecture}ForCausalLM"
    kit.assert_close(logits_of(theirs), kit.load(tmp_path / "run").logits(TOKENS), 1e-4)
