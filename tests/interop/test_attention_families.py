"""Gemma 4, the sparse-attention models and the smaller new families, against `transformers` and PEFT."""

import copy
import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors.numpy

from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_files
from MaxText.interop.hf_links import gains_and_offsets
from MaxText.model.execution import Context
from MaxText.pytrees import flat
from tests import kit
from tests.interop import test_peft
from tests.interop.saved_by_transformers import edit
from tests.interop.test_against_transformers import (
    LATENT,
    LLAMA3,
    TOKENS,
    YARN,
    cached_logits,
    export,
    our_logits,
    our_model,
    their_logits,
    their_model,
)
from tests.interop.test_families import BASE, FULL, ROUTED, SLIDING, depth, perturbed, plain

pytestmark = pytest.mark.peer

GEMMA = BASE | {"sliding_window": 9, "global_head_dim": 24, "hidden_size_per_layer_input": 0}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20}
PER_LAYER = {"hidden_size_per_layer_input": 13, "vocab_size_per_layer_input": 101}
KEY_IS_VALUE = {"attention_k_eq_v": True, "num_global_key_value_heads": 3}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.4, "rope_theta": 70.0}
SHORT_LLAMA3 = LLAMA3 | {"original_max_position_embeddings": 48}
MLA = LATENT | {"q_lora_rank": 22, "max_position_embeddings": 2048}
# With few heads, many index scores are exactly 0, and PyTorch does not say which of equal ones it takes.
SPARSE = MLA | {"index_n_heads": 20, "index_head_dim": 14, "index_topk": 11}
TEMPERATURE = {"llama_4_scaling_beta": 0.4, "original_max_position_embeddings": 12}
MODELS = {
    "gemma4_text": GEMMA
    | GEMMA_EXPERTS
    | PER_LAYER
    | KEY_IS_VALUE
    | depth(6)
    | {"layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"final_logit_softcapping": 3.0, "pad_token_id": 4},
    "deepseek_v32": SPARSE | {"rope_parameters": YARN | {"mscale": 1.3, "mscale_all_dim": 0.7}},
    "glm_moe_dsa": SPARSE | depth(5) | {"index_topk_pattern": "FSFSS"},
    "glm4_moe_lite": MLA | {"mlp_layer_types": ["sparse", "dense", "sparse"], "rope_interleave": False},
    "minimax_m2": BASE | {"num_local_experts": 5, "num_experts_per_tok": 2, "rotary_dim": 6},
    "olmoe": {field: value for field, value in (BASE | ROUTED).items() if field != "head_dim"}
    | {"clip_qkv": 1.1, "attention_bias": True},
    "qwen2_moe": BASE
    | ROUTED
    | depth(4)
    | {"shared_expert_intermediate_size": 28, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    "seed_oss": BASE | {"attention_out_bias": True, "mlp_bias": True},
    "ministral3": BASE | {"rope_parameters": YARN | TEMPERATURE | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "apertus": BASE | {"rope_parameters": SHORT_LLAMA3, "attention_bias": True},
}
VARIANTS = {
    "gemma4_text usual": GEMMA | depth(8) | {"tie_word_embeddings": False, "use_bidirectional_attention": "vision"},
    "gemma4_text scaled": GEMMA
    | KEY_IS_VALUE
    | depth(5)
    | {"hidden_size_per_layer_input": 11, "vocab_size_per_layer_input": 120, "attention_bias": True}
    | {"layer_types": [FULL, SLIDING, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2, "hidden_activation": "silu"}
    | {"rope_parameters": {FULL: SHORT_LLAMA3, SLIDING: PROPORTIONAL}},
    "gemma4_text global": GEMMA
    | {"layer_types": [FULL, FULL], "global_head_dim": 16}
    | {"rope_parameters": {FULL: PROPORTIONAL | {"factor": 3.0}, SLIDING: plain(50.0)}},
    "deepseek_v32 dense": SPARSE | {"first_k_dense_replace": 9, "index_topk": 100, "attention_bias": True},
    "glm_moe_dsa every third": SPARSE
    | depth(7)
    | {"index_topk_freq": 3, "rope_parameters": YARN, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "glm4_moe_lite plain": MLA | {"q_lora_rank": None, "norm_topk_prob": False, "tie_word_embeddings": True},
    "minimax_m2 yarn": BASE | {"num_local_experts": 3, "num_experts_per_tok": 2, "rope_parameters": YARN},
    "qwen2_moe stepped": BASE
    | ROUTED
    | depth(3)
    | {"qkv_bias": False, "decoder_sparse_step": 2, "norm_topk_prob": True},
    "ministral3 window": BASE | {"rope_parameters": plain(70.0) | TEMPERATURE, "sliding_window": 9},
    "apertus relu2": BASE | {"hidden_act": "relu2", "rope_parameters": plain(70.0)},
}
IN_CI = ("gemma4_text", "glm_moe_dsa")


def cases(names, in_ci=()):
    return [name if name in in_ci else pytest.param(name, marks=pytest.mark.exhaustive) for name in names]


def their_config(name):
    import transformers

    return transformers.AutoConfig.for_model(name.split()[0], **json.loads(json.dumps((MODELS | VARIANTS)[name])))


def random_model(name, folder):
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(their_config(name), attn_implementation="eager")
    # Gemma 4 does not scale its scores, so its trained norms are small. With norms of 1, the softmax is so sharp that
    # PyTorch's own gradients can move by over 1e-4 when the weights move by 1e-7.
    for layer in model.model.layers if name.startswith("gemma4") else ():
        layer.self_attn.q_norm.weight.data *= 0.25
    return perturbed(model.float(), folder)


def assert_same_gradients(theirs, model, params, folder):
    """One row of ours packs three documents and padding, which `transformers` takes one at a time."""
    import torch

    lengths = [37, 2, 101]
    tokens = TOKENS.reshape(1, -1)
    segments = np.repeat([1, 2, 3, 0], [*lengths, 4])[None]
    positions = np.concatenate([np.arange(length) for length in [*lengths, 4]])[None]
    weights = np.random.default_rng(1).normal(size=(1, sum(lengths), 101)).astype(np.float32)

    def loss(params):
        logits = model.logits(params, np.pad(tokens, [(0, 0), (0, 4)]), Context(positions, segments))
        return (logits[:, :-4] * weights).sum()

    # Their gradients are saved as if they were weights, so that the import puts them in our order.
    theirs = copy.deepcopy(theirs)
    documents = torch.tensor(tokens).split(lengths, dim=1)
    logits = torch.cat([theirs(document, use_cache=False).logits for document in documents], dim=1)
    (logits * torch.tensor(weights)).sum().backward()
    with torch.no_grad():
        for tensor in theirs.state_dict(keep_vars=True).values():
            tensor.copy_(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)
    theirs.save_pretrained(folder)
    expected = flat(our_model(folder)[1])

    gains, _ = gains_and_offsets(model, hf_config.read(hf_files.Source(str(folder)).config))
    gradients = flat(jax.jit(jax.grad(loss))(params))
    learned = [name for name, weight in flat(model.weights).items() if not weight.frozen]
    ours = {name: gradients[name] * gains.get(name, 1) ** 2 for name in learned}
    kit.assert_close(ours, {name: expected[name] for name in learned}, 1e-4)
    assert not any(expected[name].any() for name in expected.keys() - learned)


@pytest.mark.parametrize("name", cases(MODELS | VARIANTS, IN_CI))
def test_logits_gradients_cached_decoding_and_export(name, tmp_path, capsys):
    theirs = random_model(name, tmp_path / "theirs")
    expected = their_logits(theirs)
    model, params = our_model(tmp_path / "theirs", padding_idx=theirs.config.pad_token_id or -1)
    output = capsys.readouterr()
    assert "no effect" not in output.out + output.err
    assert "unlike" not in output.out + output.err
    kit.assert_close(our_logits(model, params), expected, 1e-4)
    kit.assert_close(cached_logits(model, params, TOKENS[:1]), expected[:1], 1e-4)
    assert_same_gradients(theirs, model, params, tmp_path / "gradients")

    exported = their_model(export(tmp_path / "theirs", tmp_path / "ours"))
    assert type(exported) is type(theirs)
    assert exported.config.max_position_embeddings == theirs.config.max_position_embeddings
    kit.assert_close(their_logits(exported), expected, 1e-4)


@pytest.mark.parametrize("name", cases(MODELS))
def test_trained_adapters_give_our_logits_in_peft_and_when_merged(name, tmp_path):
    base = random_model(name, tmp_path / "base")
    run = test_peft.tune(tmp_path, tmp_path / "base", lora_rank=3, lora_alpha=5)
    ours = kit.load(run).logits(TOKENS)
    assert np.abs(ours - their_logits(base)).max() > 0.05 * np.abs(ours).max()
    adapted = test_peft.in_peft(test_peft.export(run, tmp_path / "adapter", "export_adapter=true"))
    test_peft.assert_same(their_logits(adapted), ours)
    test_peft.assert_same(their_logits(their_model(test_peft.export(run, tmp_path / "merged"))), ours)
    adapted.save_pretrained(tmp_path / "from_peft")
    test_peft.assert_same(kit.load(tmp_path / "from_peft", **test_peft.EXACT).logits(TOKENS), ours)


@pytest.mark.exhaustive
def test_gemma_4_loads_as_it_was_published_and_trains_on_with_a_larger_vocabulary(tmp_path):
    """Those files name the global layers' sizes in two fields, and hold the keys' weights of layers that share."""
    theirs = random_model("gemma4_text", tmp_path / "base")
    theirs.save_pretrained(tmp_path / "base")
    fields = json.loads((tmp_path / "base" / "config.json").read_text())
    del fields["per_layer_config"]
    (tmp_path / "base" / "config.json").write_text(json.dumps(fields))
    edit(tmp_path / "base" / "config.json", global_head_dim=24, num_global_key_value_heads=3)
    tensors = safetensors.numpy.load_file(tmp_path / "base" / "model.safetensors")
    tensors["model.layers.5.self_attn.k_norm.weight"] = np.ones(24, np.float32)
    safetensors.numpy.save_file(tensors, tmp_path / "base" / "model.safetensors", {"format": "pt"})
    kit.assert_close(our_logits(*our_model(tmp_path / "base")), their_logits(theirs), 1e-4)

    run = test_peft.tune(tmp_path, tmp_path / "base", enable_lora=False, vocab_size=110, learning_rate=0.01)
    exported = their_model(test_peft.export(run, tmp_path / "out"))
    kit.assert_close(their_logits(exported, TOKENS + 9), kit.load(run).logits(TOKENS + 9), 1e-4)
    assert exported.model.layers[0].layer_scalar == theirs.model.layers[0].layer_scalar


OWN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
OWN_SPARSE = {"decoder_block": "deepseek", "attention_type": "mla", "base_num_kv_heads": 4, "q_lora_rank": 10}
OWN_SPARSE |= {"kv_lora_rank": 12, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 10}
OWN_SPARSE |= {"use_indexer": True, "indexer_n_heads": 20, "indexer_head_dim": 8, "indexer_topk": 5}
OWN_SPARSE |= OWN_EXPERTS | {"routed_score_func": "sigmoid"}
OWN_GEMMA = {"decoder_block": "gemma4", "attention_pattern": ["local_sliding", "global"], "sliding_window_size": 5}
OWN_GEMMA |= {"use_post_attn_norm": True, "use_post_ffw_norm": True, "query_pre_attn_scalar": 1}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("keys", "architecture"),
    [
        (
            OWN_GEMMA
            | {"global_num_kv_heads": 1, "hidden_size_per_layer_input": 4, "rope_type": "yarn"}
            | {"global_rope_proportion": 1},
            "Gemma4",
        ),
        (OWN_SPARSE | {"rope_type": "yarn"}, "DeepseekV32"),
        (OWN_SPARSE | {"indexer_rope_interleave": True, "use_index_share": True}, "GlmMoeDsa"),
        ({"decoder_block": "ministral3", "temperature_tuning": True, "temperature_tuning_interval": 5}, "Ministral3"),
        ({"decoder_block": "apertus", "mlp_activations": ["xielu"]}, "Apertus"),
        ({"decoder_block": "minimax_m2", "partial_rotary_factor": 0.5} | OWN_EXPERTS, "MiniMaxM2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_export_of_a_run_of_our_own(keys, architecture, tmp_path):
    kit.train(tmp_path, steps=2, learning_rate=0.05, **keys)
    theirs = their_model(export(tmp_path / "run", tmp_path / "out"))
    assert type(theirs).__name__ == f"{architecture}ForCausalLM"
    kit.assert_close(their_logits(theirs), kit.load(tmp_path / "run").logits(TOKENS), 1e-4)


# Fields that no class computes its logits from. `mlp_bias` and `head_dim` are idle in the sparse-attention classes.
IDLE = {"initializer_range", "use_cache", "pretraining_tp", "max_position_embeddings", "transformers_version"}
IDLE |= {"output_hidden_states", "return_dict", "chunk_size_feed_forward", "is_encoder_decoder"}
IDLE |= {"bos_token_id", "eos_token_id", "output_router_logits", "router_aux_loss_coef"}
OVERRULED = {
    "deepseek_v32": {"mlp_bias", "head_dim", "first_k_dense_replace"},
    "glm_moe_dsa": {"mlp_bias", "head_dim", "first_k_dense_replace"},
    "qwen2_moe": {"max_window_layers"},
}


@pytest.mark.parametrize("name", MODELS)
def test_every_number_and_switch_of_a_config_is_read_or_refused(name):
    config = their_config(name)
    fields = json.loads(config.to_json_string(use_diff=False))

    def understood(fields):
        try:
            return hf_config.read(fields), hf_config.training_keys(hf_config.text_model(fields))
        except Refusal:
            return None

    before = understood(fields)
    assert before
    declared = {field.name for field in dataclasses.fields(config)} - IDLE - OVERRULED.get(name, set())
    numbers = {field: fields[field] for field in declared & fields.keys() if isinstance(fields[field], int | float)}
    changed = {field: not value if isinstance(value, bool) else value + 2 for field, value in numbers.items()}
    assert len(changed) >= 10
    assert not [field for field, value in changed.items() if understood(fields | {field: value}) == before]
