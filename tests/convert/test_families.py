"""The families whose layers differ, against `transformers`. No depth here is a multiple of its pattern."""

import functools
import json

import pytest

from tests import kit
from tests.convert.test_against_transformers import (
    GROUPED,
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

pytestmark = pytest.mark.peer

FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"
BASE = GROUPED | {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 2048}
ROUTED = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
DELTA = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 7,
    "shared_expert_intermediate_size": 28,
}
LLAMA4 = {"num_local_experts": 3, "intermediate_size_mlp": 44, "attention_chunk_size": 12, "floor_scale": 7}
LONG = {"rope_type": "longrope", "short_factor": [1, 1.3, 1.1, 2], "long_factor": [1.5, 3, 9, 20], "rope_theta": 90.0}
PHI = BASE | {"hidden_size": 48, "head_dim": 8, "max_position_embeddings": 128}
GLM = {key: LATENT[key] for key in ("n_routed_experts", "n_group", "topk_group", "routed_scaling_factor")}


def plain(theta):
    return {"rope_type": "default", "rope_theta": theta}


def depth(layers):
    return {"num_hidden_layers": layers}


MODELS = {
    "qwen2": BASE | depth(3) | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    "qwen3_moe": BASE | ROUTED | depth(5) | {"decoder_sparse_step": 2, "norm_topk_prob": True},
    "smollm3": BASE | depth(5) | {"use_sliding_window": True, "sliding_window": 9},
    "olmo3": BASE | depth(5) | {"sliding_window": 9, "rope_parameters": {FULL: YARN, SLIDING: plain(300.0)}},
    "phi3": PHI | {"rope_parameters": LONG, "original_max_position_embeddings": 32},
    "glm4_moe": BASE
    | GLM
    | depth(3)
    | {"num_experts_per_tok": 3, "moe_intermediate_size": 20, "use_qk_norm": True, "attention_bias": True},
    "gemma3_text": BASE
    | depth(7)
    | {"sliding_window": 9, "sliding_window_pattern": 3, "query_pre_attn_scalar": 7, "final_logit_softcapping": 3.0}
    | {"rope_parameters": {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0}, SLIDING: plain(50.0)}},
    "gpt_oss": BASE
    | depth(5)
    | {"sliding_window": 9, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.0}
    | {"rope_parameters": YARN | {"truncate": False}},
    "llama4_text": BASE | LLAMA4 | depth(5) | {"interleave_moe_layer_step": 2, "attn_scale": 0.4},
    "qwen3_next": BASE | ROUTED | DELTA | depth(5),
}
VARIANTS = {
    "qwen2 tied": BASE | {"tie_word_embeddings": True, "rope_parameters": YARN},
    "qwen3 windows": BASE | depth(3) | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3_moe listed": BASE
    | ROUTED
    | depth(4)
    | {"mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 9},
    "qwen3_moe dense": BASE | ROUTED | {"mlp_only_layers": [0, 1]},
    "smollm3 listed": BASE | depth(4) | {"no_rope_layers": [0, 1, 1, 0], "mlp_bias": True, "attention_bias": True},
    "olmo2": BASE | {"attention_bias": True, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 48}},
    "olmo3 scaled alike": BASE | depth(5) | {"sliding_window": 9, "rope_parameters": {FULL: YARN, SLIDING: YARN}},
    "phi3 short": PHI | {"rope_parameters": LONG | {"attention_factor": 1.3}, "original_max_position_embeddings": 70},
    "phi3 partial": BASE | {"partial_rotary_factor": 0.75, "sliding_window": 9, "tie_word_embeddings": True},
    "glm4_moe unshared": BASE | GLM | {"num_experts_per_tok": 2, "n_shared_experts": 0, "first_k_dense_replace": 0},
    "gemma3_text deep": BASE | depth(14) | {"sliding_window": 9, "tie_word_embeddings": False, "attention_bias": True},
    "gemma3_text global": BASE | {"layer_types": [FULL, FULL]},
    "gpt_oss unscaled": BASE
    | depth(3)
    | {"sliding_window": 9, "num_local_experts": 4, "layer_types": [FULL, SLIDING, SLIDING]}
    | {"rope_parameters": plain(70.0), "attention_bias": False},
    "llama4_text deep": BASE
    | LLAMA4
    | depth(9)
    | {"num_experts_per_tok": 2, "use_qk_norm": False, "attention_bias": True}
    | {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 48}},
    "llama4_text listed": BASE
    | LLAMA4
    | depth(3)
    | {"moe_layers": [0, 2], "no_rope_layers": [1, 0, 0], "rope_parameters": YARN},
    "qwen3_next alternating": BASE
    | ROUTED
    | DELTA
    | depth(5)
    | {"full_attention_interval": 2, "linear_conv_kernel_dim": 3, "attention_bias": True, "rope_parameters": YARN},
    "qwen3_next dense": BASE | DELTA | depth(3) | {"num_experts": 0, "layer_types": [FULL, LINEAR, LINEAR]},
}
ALL = [*MODELS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in VARIANTS)]


def perturbed(model, folder):
    for tensor in {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values():
        tensor += 0.15 * tensor.new_empty(tensor.shape).normal_()
    model.save_pretrained(folder, max_shard_size="200KB")
    return model.eval()


def random_model(name, folder, **changes):
    import torch
    import transformers

    torch.manual_seed(0)
    fields = json.loads(json.dumps((MODELS | VARIANTS)[name] | changes))  # The config would change nested fields.
    config = transformers.AutoConfig.for_model(name.split()[0], **fields)
    return perturbed(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), folder)


@pytest.fixture(scope="module")
def round_trip(tmp_path_factory):
    """A function that returns a random model, its folder, and that of its export."""

    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("round-trip")
        theirs = random_model(name, folder / "theirs")
        return theirs, folder / "theirs", export(folder / "theirs", folder / "ours")

    return make


@pytest.mark.parametrize("name", ALL)
def test_import_cached_decoding_and_export(name, round_trip, capsys):
    theirs, source, target = round_trip(name)
    expected = their_logits(theirs)
    model, params = our_model(source)
    output = capsys.readouterr()
    assert "no effect" not in output.out + output.err
    assert "unlike" not in output.out + output.err
    kit.assert_close(our_logits(model, params), expected, 1e-4)
    kit.assert_close(cached_logits(model, params, TOKENS[:1]), expected[:1], 1e-4)
    exported = their_model(target)
    assert type(exported) is type(theirs)
    kit.assert_close(their_logits(exported), expected, 1e-4)
