"""The families whose layers differ, against `transformers`. No depth here is a multiple of its pattern."""

import functools
import json

import jax
import numpy as np
import pytest

from MaxText import pyconfig
from MaxText.data.batch import Batch
from MaxText.errors import Refusal
from MaxText.inference.cache import CacheFormat
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.runner import Runner
from MaxText.run.config import config_for_training
from MaxText.store.weights import initial_params
from MaxText.training.job import build_job
from tests import kit
from tests.interop.saved_by_transformers import edit
from tests.interop.test_against_transformers import (
    GROUPED,
    LATENT,
    LLAMA3,
    TOKENS,
    YARN,
    cached_logits,
    export,
    our_logits,
    our_model,
    positions,
    their_logits,
    their_model,
)
from tests.interop.test_against_transformers import random_model as random_older_model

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
    | {"sliding_window": 9, "num_local_experts": 5, "num_experts_per_tok": 2}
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
    | {"rope_parameters": plain(70.0), "attention_bias": False, "swiglu_limit": 1.0},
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


@pytest.mark.exhaustive
def test_every_family_is_exported_for_transformers_4_57_too(round_trip, in_4_57):
    expected = {name: their_logits(round_trip(name)[0]) for name in MODELS}
    results = in_4_57([("logits", round_trip(name)[2], TOKENS.tolist()) for name in MODELS])
    kit.assert_close(dict(zip(MODELS, map(np.array, results), strict=True)), expected, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gemma3_text", "gpt_oss", "qwen3_next"])
def test_twenty_adamw_steps_follow_pytorch(name, tmp_path):
    """Unlike Llama's, this loop needs no correction: these families keep each weight in PyTorch's units."""
    import torch

    # With a smaller epsilon, DeltaNet's output norm turns a small q . k into its sign. On random weights, PyTorch
    # then cannot follow even itself from a start that differs by 1e-7.
    theirs = random_model(name, tmp_path, **{"rms_norm_eps": 1e-3} if name == "qwen3_next" else {}).train()
    optimizer = torch.optim.AdamW(theirs.parameters(), 2e-3, (0.9, 0.95), 1e-8, 0.1)
    keys = {"learning_rate": 2e-3, "warmup_steps_fraction": 0, "cosine_learning_rate_final_fraction": 1, "steps": 20}
    keys |= {"load_parameters_path": str(tmp_path), "dtype": "float32", "max_target_length": 32, "scan_layers": True}
    keys |= {"per_device_batch_size": 4, "gradient_clipping_threshold": 0.5, "dataset_type": "synthetic"}
    keys |= {"load_balance_loss_weight": 0, "gdn_chunk_size": 12}
    config = config_for_training(pyconfig.Request(overrides=keys))
    job = build_job(config, jax.devices()[:1])
    state = job.train_step.initial_state(initial_params(config, job.model))
    step = job.train_step.jitted()
    ones = np.ones((4, 32), np.int32)
    losses = []
    for rows in np.random.default_rng(0).zipf(1.5, (20, 4, 33)).astype(np.int32) % 101:
        inputs = rows[:, :-1]
        state, metrics = step(state, Batch(inputs, rows[:, 1:], positions(inputs), ones, ones.astype(np.float32)))
        logits = theirs(torch.tensor(inputs), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(rows[:, 1:]).flatten().long())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        losses.append((float(metrics["learning/loss"]), loss.item()))
    ours, expected = np.transpose(losses)
    print(f"largest difference: {np.abs(ours - expected).max():.1e}")
    assert expected[-1] < expected[0] - 0.5
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-3)


def test_generation_goes_on_past_longropes_short_length(round_trip):
    theirs, source, _ = round_trip("phi3")
    model, params = our_model(source)
    engine = Engine(Runner(model, params), CacheFormat(model.execution.layout, model.execution.dtype), slots=2)
    generations = [Generation(TOKENS[0, :length].tolist(), 6, wants_logprobs=True) for length in (29, 32)]
    engine.run(generations)
    for generation in generations:
        for count, token in enumerate(generation.tokens):
            logits = their_logits(theirs, np.array([generation.prompt + generation.tokens[:count]]))[0, -1]
            assert generation.logprobs[count].logprob == pytest.approx(
                float(jax.nn.log_softmax(logits)[token]), abs=1e-4
            )


def test_mxfp4_experts_are_read_as_transformers_reads_them(tmp_path):
    import safetensors.torch
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    theirs = random_model("gpt_oss", tmp_path / "plain", hidden_size=64, intermediate_size=32, **depth(1))
    tensors = dict(theirs.state_dict())
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors[name].shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 125, blocks.shape[:-1], dtype=torch.uint8)
        tensors.pop(name).copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    theirs.config.save_pretrained(tmp_path)
    edit(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    kit.assert_close(our_logits(*our_model(tmp_path)), their_logits(theirs), 1e-4)

    del tensors[f"{name}_scales"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(Refusal, match="quantized to MXFP4, without"):
        our_model(tmp_path)


# Fields as the published files of `transformers` 4 have them. None removes one.
OLDER_SPELLINGS = {
    "gemma3_text": {"rope_theta": 700.0, "rope_local_base_freq": 30.0, "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "layer_types": None},
    "olmo3": {"rope_theta": 500000, "rope_scaling": YARN | {"rope_theta": 500000, "attention_factor": 1.2}},
    "phi3": {"rope_scaling": {"type": "longrope", "short_factor": [1] * 4, "long_factor": [1, 2, 3, 4]}},
    "qwen2": {"rope_theta": 700.0, "layer_types": None, "max_window_layers": 1},
    "gpt_oss": {"layer_types": None},
    "llama4_text": {"rope_scaling": LLAMA3 | {"high_freq_factor": 1.0, "original_max_position_embeddings": 48}}
    | {"layer_types": None, "moe_layers": None, "no_rope_layers": []},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OLDER_SPELLINGS)
def test_older_spellings_survive_a_longer_context(name, tmp_path):
    random_model(name, tmp_path / "old")
    path = tmp_path / "old" / "config.json"
    fields = json.loads(path.read_text()) | {"rope_parameters": None} | OLDER_SPELLINGS[name]
    kept = {field: value for field, value in fields.items() if value is not None or field == "pad_token_id"}
    path.write_text(json.dumps(kept))
    exported = export(tmp_path / "old", tmp_path / "new", max_target_length=4096)
    expected = their_logits(their_model(tmp_path / "old"))
    kit.assert_close(our_logits(*our_model(tmp_path / "old")), expected, 1e-4)
    kit.assert_close(their_logits(their_model(exported)), expected, 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "stored_as", "prefix"),
    [
        ("deepseek_v3", "kimi_k2", "model.layers.3"),
        ("glm4_moe", "glm4_moe", "model.layers.3"),
        ("qwen3_next", "qwen3_next", "mtp"),
    ],
)
def test_a_stored_multi_token_layer_is_left_out(name, stored_as, prefix, tmp_path, capsys):
    import safetensors.torch
    import torch

    theirs = random_older_model(name, tmp_path) if name == "deepseek_v3" else random_model(name, tmp_path)
    theirs.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors") | {f"{prefix}.enorm.weight": torch.ones(36)}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    edit(tmp_path / "config.json", model_type=stored_as)
    kit.assert_close(our_logits(*our_model(tmp_path)), their_logits(theirs), 1e-4)
    assert "multi-token prediction module" in capsys.readouterr().out


OWN_DELTA = {"gdn_num_key_heads": 2, "gdn_num_value_heads": 4, "gdn_key_head_dim": 12, "gdn_value_head_dim": 6}
OWN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("keys", "architecture"),
    [
        ({"attention_bias": True, "attention_output_bias": False, "query_pre_attn_scalar": 3}, "Qwen2"),
        ({"nope_layers": [0], "attention_pattern": ["local_sliding", "global"], "sliding_window_size": 5}, "SmolLM3"),
        ({"norm_position": "post", "use_qk_norm": True, "qk_norm_type": "all_heads", "rope_type": "yarn"}, "Olmo2"),
        ({"partial_rotary_factor": 0.5, "fused_mlp": True, "scale_embeddings": True}, "Phi3"),
        (
            {
                "rope_type": "longrope",
                "original_seq_len": 32,
                "longrope_short_factor": [1] * 4,
                "longrope_long_factor": [3] * 4,
            },
            "Llama",
        ),
        (
            {"decoder_block": "qwen3_moe", "shard_exp_on_fsdp": True, "first_num_dense_layers": 1} | OWN_EXPERTS,
            "Qwen3Moe",
        ),
        (
            {"decoder_block": "qwen3_next", "inhomogeneous_layer_cycle_interval": 2} | OWN_DELTA | OWN_EXPERTS,
            "Qwen3Next",
        ),
        ({"decoder_block": "glm4_moe"} | OWN_EXPERTS, "Glm4Moe"),
        ({"decoder_block": "llama4", "chunk_attn_window_size": 8, "nope_layer_interval": 2} | OWN_EXPERTS, "Llama4"),
        (
            {
                "decoder_block": "gemma3",
                "sliding_window_size": 5,
                "use_post_attn_norm": True,
                "use_post_ffw_norm": True,
            },
            "Gemma3",
        ),
        (
            {"decoder_block": "gpt_oss", "sliding_window_size": 5, "attention_sink": True, "mlp_activations_limit": 0.5}
            | OWN_EXPERTS,
            "GptOss",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_export_of_a_run_of_our_own(keys, architecture, tmp_path):
    kit.train(tmp_path, steps=3, learning_rate=0.1, **keys)
    theirs = their_model(export(tmp_path / "run", tmp_path / "out"))
    assert type(theirs).__name__ == f"{architecture}ForCausalLM"
    kit.assert_close(their_logits(theirs), kit.load(tmp_path / "run").logits(TOKENS), 1e-4)
