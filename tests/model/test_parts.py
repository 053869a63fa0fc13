"""The families' parts, mixed as no family has them: each way of running a model must give the same numbers."""

import math

import jax
import numpy as np
import pytest

from MaxText import console
from MaxText.errors import Refusal
from MaxText.inference.cache import CacheFormat
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.runner import Runner
from MaxText.interop import hf_config
from MaxText.model import cost
from MaxText.model.architecture import build_spec
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.pytrees import flat
from tests import kit

DELTA = {"gdn_num_key_heads": 2, "gdn_num_value_heads": 4, "gdn_key_head_dim": 8, "gdn_value_head_dim": 6}
LONGROPE = {"rope_type": "longrope", "longrope_short_factor": [1] * 4, "longrope_long_factor": [2, 3, 4, 5]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "routed_mlp_bias": True, "router_logit_bias": True}
# One layer of DeltaNet and one of chunks with sinks.
HYBRID = DELTA | {
    "token_mixers": ["gated_delta_net", "attention"],
    "gdn_chunk_size": 6,
    "attention_type": "chunk",
    "chunk_attn_window_size": 3,
    "attention_sink": True,
    "attention_output_gate": True,
    "mlp_activations": ["relu2"],
}
# Mamba's one group is shared across devices. The last layer has only an MLP.
RECURRENT = {"token_mixers": ["mamba2", "kda", "gated_conv", "none"], "base_num_decoder_layers": 4}
RECURRENT |= {"mamba_num_heads": 4, "mamba_head_dim": 6, "mamba_num_groups": 1, "mamba_state_dim": 5}
RECURRENT |= {"kda_num_heads": 4, "kda_head_dim": 6, "gated_conv_bias": True, "residual_multiplier": 0.7}
MODELS = {
    "hybrid": HYBRID,
    "recurrent": RECURRENT,
    "single branches, latent experts": RECURRENT
    | EXPERTS
    | {"token_mixers": ["mamba2", "none"], "single_branch_layers": True, "mamba_num_groups": 2, "moe_latent_dim": 16},
    "windows": LONGROPE
    | {"attention_pattern": ["local_sliding", "global"], "sliding_window_size": 4, "attention_sink": True}
    | {"original_seq_len": 5, "norm_position": "post", "use_qk_norm": True, "qk_norm_type": "all_heads"},
    "latent": {"attention_type": "mla", "kv_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
    | {"v_head_dim": 6, "base_num_kv_heads": 4, "attention_sink": True, "attention_output_gate": True}
    | {"chunk_attn_window_size": 5, "nope_layers": [1], "temperature_tuning": True, "temperature_tuning_interval": 2},
    "biased experts": EXPERTS | {"mlp_activations_limit": 1, "base_shared_mlp_dim": 16, "shared_expert_gate": True},
    "ungated experts": EXPERTS | {"mlp_activations": ["relu2"], "routed_weight_on_input": True},
}
SLOW = pytest.mark.slow
EXHAUSTIVE = pytest.mark.exhaustive
OTHERS = [pytest.param(name, marks=EXHAUSTIVE) for name in MODELS if name != "hybrid"]


def spec_of(**keys):
    config = kit.config(**keys)
    return build_spec(config)


def perturbed(model):
    """Returns first weights with noise, so that no sink or bias is 0."""
    rng = np.random.default_rng(0)

    def noisy(leaf):
        return jax.device_put(np.asarray(leaf) + rng.normal(0, 0.1, leaf.shape).astype(np.float32), leaf.sharding)

    return jax.tree.map(noisy, model.init(0))


def gradients(devices=1, **keys):
    job = kit.job(devices, sharding_tolerance=8, **keys)
    state = job.train_step.initial_state(perturbed(job.model))
    batch = jax.device_put(kit.packed_batch(), job.batch_sharding(job.plan.rows))
    sums, grads = jax.jit(job.train_step.gradients)(state, batch)
    return jax.device_get({"loss": sums.objective, "gradients": grads})


@pytest.mark.parametrize("name", ["hybrid", "recurrent", *(each for each in OTHERS if each.values != ("recurrent",))])
def test_packed_documents_equal_the_same_documents_alone(name):
    model = kit.job(**MODELS[name]).model
    params = perturbed(model)
    ids = np.random.default_rng(0).integers(264, size=16)
    documents = [slice(0, 4), slice(4, 5), slice(5, 14)]
    # The first sequence packs them. Each of the others has one, and then padding.
    inputs, positions, segments = np.zeros((3, 4, 16), np.int32)
    for number, own in enumerate(documents, 1):
        for row, place in ((0, own), (number, slice(own.stop - own.start))):
            inputs[row, place] = ids[own]
            positions[row, place] = np.arange(own.stop - own.start)
            segments[row, place] = number
    logits = np.asarray(jax.jit(model.logits)(params, inputs, Context(positions, segments)))
    kit.assert_close(logits[0, :14], logits[1:][segments[1:] != 0])


MESHES = {
    "fsdp, sequence, tensor": {"ici_sequence_parallelism": 2, "ici_tensor_parallelism": 2},
    "data, expert": {"ici_data_parallelism": 2, "ici_expert_parallelism": 2},
    "sequence, accumulated": {"ici_sequence_parallelism": 2, "ici_tensor_sequence_parallelism": 2}
    | {"gradient_accumulation_steps": 2, "remat_policy": "minimal"},
}


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        pytest.param(name, mesh, marks=SLOW if name == "hybrid" and "fsdp" in mesh else EXHAUSTIVE)
        for name in MODELS
        for mesh in MESHES
        if "fsdp" in mesh or name in ("hybrid", "recurrent") or ("expert" in mesh and "experts" in name)
    ],
)
def test_eight_devices_equal_one(name, mesh):
    reference = {"attention": "dot_product", "remat_policy": "none", "sparse_matmul": "experts" not in name}
    kit.assert_close(gradients(8, **MODELS[name] | MESHES[mesh]), gradients(**MODELS[name] | reference), 1e-4)


@EXHAUSTIVE
@pytest.mark.parametrize("name", ["hybrid", "single branches, latent experts"])
def test_a_pipeline_of_hybrid_layers_equals_one_device(name):
    keys = MODELS[name] | {"base_num_decoder_layers": 5}
    kit.assert_close(gradients(8, ici_pipeline_parallelism=2, **keys), gradients(**keys), 1e-4)


@EXHAUSTIVE
@pytest.mark.parametrize("name", ["biased experts", "ungated experts"])
@pytest.mark.parametrize(
    "keys",
    [{"grouped_matmul": "batched", "shard_exp_on_fsdp": True}, {"sparse_matmul": False, "capacity_factor": 4}],
    ids=str,
)
def test_every_path_of_the_experts_equals_the_reference(name, keys):
    kit.assert_close(gradients(2, **MODELS[name] | keys), gradients(sparse_matmul=False, **MODELS[name]), 1e-4)


@pytest.mark.parametrize("name", [pytest.param("hybrid", marks=SLOW), *OTHERS])
def test_generations_that_share_the_slots_equal_the_forward_pass(name):
    model = kit.job(**MODELS[name]).model
    params = perturbed(model)
    engine = Engine(
        Runner(model, jax.tree.map(lambda leaf: leaf, params)),
        CacheFormat(model.execution.layout, model.execution.dtype),
        slots=2,
    )
    ids = np.random.default_rng(0).integers(264, size=10).tolist()
    generations = [Generation(ids[:length], 6, wants_logprobs=True) for length in (1, 10, 3)]
    engine.run(generations)

    forward = jax.jit(model.logits)
    positions = np.arange(16)[None]
    for generation in generations:
        tokens = np.array([(generation.prompt + generation.tokens + [0] * 16)[:16]])
        for count, token in enumerate(generation.tokens):
            length = len(generation.prompt) + count
            logits = forward(params, tokens, Context(positions, (positions < length).astype(np.int32)))[0, length - 1]
            assert generation.logprobs[count].logprob == pytest.approx(
                float(jax.nn.log_softmax(logits)[token]), abs=1e-4
            )


@EXHAUSTIVE
@pytest.mark.parametrize("name", ["hybrid", "recurrent"])
def test_a_hybrid_resumes_exactly_and_decodes_from_a_saved_prompt(name, tmp_path):
    kit.write_corpus(tmp_path / "corpus.jsonl")
    keys = MODELS[name] | {"grain_train_files": str(tmp_path / "corpus.jsonl"), "learning_rate_schedule_steps": 6}
    keys |= {"dtype": "bfloat16", "opt_type": "muon", "mtp_num_layers": 1}
    kit.train(tmp_path / "whole", **keys)
    for steps in (3, 6):
        kit.train(tmp_path / "parts", **keys | {"steps": steps})
    run = tmp_path / "whole" / "run"
    assert kit.metric(tmp_path / "parts" / "run") == kit.metric(run)
    assert kit.metric(run)[-1][1] < kit.metric(run)[0][1]

    def complete(devices=1, **keys):
        return kit.load(run, devices, prefill_cache_dir=str(tmp_path / "prompts"), **keys).generate(
            "warp", max_new_tokens=6
        )

    assert complete() == complete(load_from_prefill_dir=True)
    assert complete(dtype="float32") == complete(2, dtype="float32", ici_tensor_parallelism=2)


def test_the_cache_of_delta_net_does_not_grow():
    model = build_model(kit.config(token_mixers=["gated_delta_net"], **DELTA), jax.devices()[:1])
    engine = Engine(Runner(model), CacheFormat(model.execution.layout, model.execution.dtype), slots=3)
    assert engine.cache_bytes == 2 * 3 * 4 * (4 * 8 * 6 + 4 * (2 * 2 * 8 + 4 * 6))


@pytest.mark.parametrize(
    ("keys", "groups"),
    [
        ({"decoder_block": "gemma3", "base_num_decoder_layers": 14}, {"layers": (6, 2), "layers_remainder": (2, 1)}),
        ({"attention_pattern": ["global"] * 5 + ["local_sliding"] * 3}, {"layers": (1, 5), "layers_from_5": (1, 3)}),
        ({"attention_pattern": ["local_sliding", "global"], "nope_layer_interval": 4}, {"layers": (4, 2)}),
    ],
    ids=["remainder", "runs", "two patterns"],
)
def test_layers_are_grouped_so_that_few_blocks_are_compiled(keys, groups):
    spec = spec_of(**{"sliding_window_size": 4, "base_num_decoder_layers": 8} | keys)
    assert {group.name: (len(group.pattern), group.repeats) for group in spec.groups} == groups


def test_flops_know_latent_experts_and_layers_of_one_branch():
    model = kit.job(**MODELS["single branches, latent experts"]).model
    assert cost.weight_flops(model.spec) == 6 * weights_met(model)


def weights_met(model):
    """A token meets two experts of four."""
    return sum(
        math.prod(weight.stored_shape) * (2 / 4 if "exp" in weight.axes else 1)
        for weight in flat(model.weights).values()
        if weight.role in ("matrix", "router", "head")
    )


def test_flops_know_the_parts():
    model = kit.job(**HYBRID | MODELS["biased experts"]).model
    assert cost.weight_flops(model.spec) == 6 * weights_met(model)
    delta_net = 3 * 4 * 8 * 6 + 4 * (2 * 2 * 8 + 4 * 6)
    chunks = 1.5 * 4 * 2 * 8
    assert cost.attention_flops(model.spec, 300) == cost.attention_flops(model.spec, 30000) == 6 * (delta_net + chunks)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"attention_type": "chunk"}, "chunk_attn_window_size=0"),
        ({"chunk_attn_window_size": 4}, "Set attention_type=chunk"),
        ({"attention_pattern": ["global"] * 3}, "attention_pattern has 3 entries"),
        ({"nope_layers": [2]}, "nope_layers names layer 2"),
        (EXPERTS | {"interleave_moe_layer_step": 3}, "leave none of the 2 layers"),
        (HYBRID | {"gdn_num_key_heads": 3}, "gdn_num_key_heads=3 does not divide"),
        (RECURRENT | {"mamba_num_groups": 3}, "mamba_num_groups=3 does not divide"),
        (RECURRENT | {"mamba_time_step_limit": [2, 1]}, "begins with the larger value"),
        (EXPERTS | {"single_branch_layers": True}, "experts need a layer of their own"),
        (LONGROPE | {"longrope_long_factor": [1]}, "longrope_long_factor has 1 entries"),
        ({"query_pre_attn_scalar": 3, "fold_query_scale": True}, "Set fold_query_scale=auto"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(Refusal, match=message):
        spec_of(**keys)


@pytest.mark.parametrize(
    "keys",
    [
        {"gdn_key_head_dim": 8},
        {"mamba_state_dim": 8},
        {"base_mlp_dim": 8, "single_branch_layers": True},
        {"parallel_residual": True, "single_branch_layers": True},
        {"temperature_tuning": True},
        {"local_rope_max_timescale": 50},
        {"rope_truncate": False},
        {"attention_sink": True, "token_mixers": ["gated_delta_net"]},
        {"shared_expert_gate": True} | EXPERTS,
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_part_that_no_layer_has_is_announced(keys, capsys, monkeypatch):
    monkeypatch.setattr(console, "_said", set())
    spec_of(**keys)
    assert f"{next(iter(keys))} has no effect" in capsys.readouterr().err


def test_export_names_the_parts_that_no_class_has():
    config = kit.config(attention_sink=True, attention_output_gate=True)
    with pytest.raises(Refusal, match="cannot have attention_sink=True, attention_output_gate=True"):
        hf_config.write(config.flat(), build_spec(config))
