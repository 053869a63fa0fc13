"""No key is accepted and ignored: changing it changes something that a user sees, or gets a note or a refusal."""

import functools
import json
import os
import re
import subprocess
import sys
import typing

import pytest

from MaxText.errors import Refusal
from MaxText.pyconfig.config import OWNERS, SECTIONS
from MaxText.pyconfig.files import STORED_ONLY
from tests import kit, mishaps
from tests.pyconfig import observers

HINTS = {key for key, section in OWNERS.items() if key in section.hints}
REFUSED = {key for key, section in OWNERS.items() if key in section.refused}
OF_THE_STEP = (
    "model positions experts precision quantization expert_kernel memory optimizer lora preference guards mesh pipeline"
)
OBSERVER_OF_SECTION = dict.fromkeys(OF_THE_STEP.split(), observers.step) | {
    "decode": observers.decode,
    "serve": observers.microbenchmark,
    "launch": observers.launch,
}
OBSERVER_OF_KEY = {
    "attention": observers.step,
    "context_parallel_strategy": observers.train,
    "expert_exchange": observers.train,
    "compile_topology": observers.launch,
    "compile_topology_num_slices": observers.launch,
    "batches_file": observers.command("inspect_data"),
    "audit_output_file": observers.command("audit_data"),
    "replay_step": observers.on_weights("replay", run_name="run", base_output_directory="..", load_parameters_path=""),
    "replay_output_file": observers.on_weights(
        "replay", run_name="run", base_output_directory="..", load_parameters_path="", replay_step=5
    ),
    "step_timeout_seconds": observers.stalled,
    "export_path": observers.on_weights("export"),
    "export_towers": observers.on_weights("export", export_path="exported"),
    "export_adapter": observers.on_weights("export", export_path="exported"),
    "hf_lora_adapter_path": observers.decode,
    "average_checkpoints": observers.command("average"),
    "force_unroll": observers.on_weights(
        "generate_param_only_checkpoint", run_name="copy", checkpoint_storage_use_ocdbt=False
    ),
    "report_path": observers.on_weights("report", report_runs="../run"),
    "report_runs": observers.on_weights("report", run_name="run", base_output_directory=".."),
}
EXPERTS = {"decoder_block": "deepseek", "num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
LATENT = {"attention_type": "mla", "kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
INDEXER = {"use_indexer": True, "indexer_n_heads": 2, "indexer_head_dim": 8, "indexer_topk": 4, "use_index_share": True}
BOTH_REACHES = {"attention_pattern": ["local_sliding", "global"]}
DELTA_NET = {"gdn_num_key_heads": 1, "gdn_num_value_heads": 2, "gdn_key_head_dim": 8, "gdn_chunk_size": 4}
DELTA_NET |= {"sharding_tolerance": 9}  # Its convolutions are a large share of so small a model.
# Keys that are set on both sides, so that a key is seen at work and not only in a note. The first match counts.
CONTEXTS = {
    "llama3_rope_.*": {"rope_type": "llama3.1", "llama3_rope_original_seq_len": 128},
    "original_seq_len|rope_theta|rope_factor|beta_.*|mscale": {"rope_type": "yarn", "head_dim": 32},
    "rope_truncate|rope_interleave": {"rope_type": "yarn", "head_dim": 32},
    "longrope_.*": {"rope_type": "longrope", "longrope_short_factor": [1] * 4, "longrope_long_factor": [2] * 4},
    "local_rope_max_timescale|attention_pattern": {"attention_type": "local_sliding", "sliding_window_size": 4},
    "chunk_attn_window_size": {"attention_type": "chunk", "chunk_attn_window_size": 4},
    "temperature_tuning.*": {"nope_layer_interval": 1, "temperature_tuning": True},
    "qk_clip_threshold": {"use_qk_clip": True},
    "index.*|use_index_share": INDEXER,
    "use_double_wide_mlp": {"num_kv_shared_layers": 1},
    "vocab_size_per_layer_input": {"hidden_size_per_layer_input": 4},
    ".*_rope_proportion": {"decoder_block": "gemma4", "sliding_window_size": 4} | BOTH_REACHES,
    "qk_norm_type": {"use_qk_norm": True},
    "gdn_.*": DELTA_NET | {"token_mixers": ["gated_delta_net"]},
    "kda_.*": {"token_mixers": ["kda"], "kda_num_heads": 2, "kda_head_dim": 8, "sharding_tolerance": 9},
    "mamba_.*": {"token_mixers": ["mamba2"], "mamba_num_heads": 4, "mamba_num_groups": 1, "sharding_tolerance": 9},
    "gated_conv_.*": {"token_mixers": ["gated_conv"], "sharding_tolerance": 9},
    "inhomogeneous_layer_cycle_interval": DELTA_NET | {"decoder_block": "qwen3_next"},
    "interleave_moe.*|mlp_only_layers|base_shared_mlp_dim|shared_expert_gate|router_logit_bias": EXPERTS,
    "q_lora_rank|kv_lora_rank|qk_.*_head_dim|v_head_dim": LATENT,
    "routed_bias_update_rate": EXPERTS | {"routed_bias": True},
    "num_experts_per_tok|sparse_matmul|capacity_factor|use_random_routing|load_balance.*|base_moe.*": EXPERTS,
    "first_num.*|moe_latent_dim|shared_experts|routed_.*|norm_topk_prob|grouped_matmul|shard_exp_on_fsdp": EXPERTS,
    "normalize_embedding_logits": {"logits_via_embedding": True},
    "mtp_loss_scaling_factor": {"mtp_num_layers": 1},
    "wsd_.*|warmup_steps_fraction": {"lr_schedule_type": "wsd", "steps": 100},
    "num_epoch": {"steps": 12},
    "eval_holdout_seed": {"eval_holdout_fraction": 0.3, "eval_interval": 6},
    "max_rollbacks": {"learning_rate": 1e30},
    "text_encoding|lowercase": {"grain_train_files": "../upper.txt"},
    "rebuild_token_cache": {"token_cache": False},
    "sharding_tolerance": {"base_emb_dim": 36},
    "max_num_checkpoints_to_keep": {"checkpoint_period": 2},
    "launch_compile": {"auto_config": True, "launch_compile": False},
    "use_sft|sft_.*|chat_template.*": {"use_sft": True, "grain_train_files": "../chat.jsonl", "max_target_length": 64},
    "distill_(alpha|temperature|top_k)": {"distill_teacher_path": "../run"},
    "muon_.*": {"opt_type": "muon"},
    "lora_.*": {"enable_lora": True},
    "frozen_weight_dtype": {"enable_lora": True},
    "dpo_.*": {"use_dpo": True},
    "activations_in_float32|logits_dot_in_fp32|cast_logits_to_fp32|float32_.*": {
        "dtype": "bfloat16",
        "attention": "dot_product",
    },
    "enable_dropout": {"dropout_rate": 0.5},
    "decode_seed|decode_sampling_temperature": {"decode_sampling_strategy": "weighted"},
    "decode_sampling_nucleus_p": {"decode_sampling_strategy": "nucleus", "decode_sampling_nucleus_p": 0.99},
    "decode_sampling_top_k": {"decode_sampling_strategy": "topk", "decode_sampling_top_k": 200},
}
# Where `other_value` would not know what to take.
VALUES = {
    "mlp_activations": ["gelu"],
    "attention_pattern": ["local_sliding", "global"],
    "gdn_norm_epsilon": 0.1,
    "mamba_time_step_limit": [0.01, 0.02],
    "nope_layers": [1],
    "index_share_pattern": "F",
    "num_kv_shared_layers": 1,
    "global_num_kv_heads": 1,
    "vocab_size_per_layer_input": 512,
    "mlp_only_layers": [1],
    "longrope_short_factor": [3] * 4,
    "longrope_long_factor": [3] * 4,
    "mesh_axes": list(reversed(kit.config().mesh.mesh_axes)),
    "data_sharding": [["data"]],
    "logical_axis_rules": [],
    "phases": [{"start_step": 2, "restart_data": True}],
    "eval_sets": [{"name": "set", "files": "absent"}],
    "data_mixture": [{"name": "source", "files": "absent"}],
    "sweep": {"learning_rate": [1, 2]},
    "sweep_trial": 0,
    "ladder_flops": [1e9],
    "adamw_mask": ["norm"],
    "param_groups": [{"match": "head", "learning_rate_scale": 2}],
    "muon_weight_decay": 0.5,
    "learning_rate_ramp": [1, 2, 0.5],
    "lr_reference_layers": 32,
    "trainable_parameters_mask": ["norm"],
    "lora_module_path": "query",
    "data_rules": 1,
    "skip_records": ["too_long"],
    "chat_template": "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}{{ eos_token }}{% endfor %}",
    "special_markers": ["warp=<s>"],
    "compiler_flags": ["--xla_no_such_flag"],
    "launch_env": ["A=b"],
    "launch_secrets": ["A=b/c"],
    "launch_volumes": ["claim:/data"],
    "launch_options": ["--priority=high"],
    "decode_stop_strings": [" ", "e", "a", "r"],
    "ar_cache_axis_order": "3,2,1,0",
    "inference_microbenchmark_prefill_lengths": "4",
    "inference_microbenchmark_stages": "prefill",
    "text_encoding": "cp1251",
    "distill_teacher_path": "../run",
    "checkpoint_period": 2,
    "checkpoint_period_seconds": 1e-9,
    "max_num_checkpoints_to_keep": 1,
    "num_epoch": 1,
    "skip_batches": [[2, 3]],
    "step_timeout_seconds": 0.5,
    "decoder_block": "qwen3",
    "opt_type": "muon",
    "make_vocab_size_divisible_by": 128,
    "param_scan_axis": 0,
    "token_file_separator": 7,
    "sharding_tolerance": 9,
    "average_checkpoints": ["one", "two"],
    "compile_topology": "v5e-8",
    **{f"{tensor}_quantization_calibration_method": "fixed,-224,224" for tensor in ("weight", "act", "bwd")},
}
# Keys that show only in timing, over a socket or on other hardware, by the test that watches that.
WATCHED = {
    "commands/test_data_commands.py::test_hosts_expansion": "expansion_factor_real_data",
    "commands/test_watching.py::test_a_terminal_gets_one_live_line": "log_period",
    "data/corpus/test_cache.py::test_the_workers": "grain_worker_count",
    "data/formats/test_hf.py::test_the_token_is_handed": "hf_access_token",
    "inference/test_decode.py::test_streaming_prints": "decode_stream",
    "inference/test_decode.py::test_the_cache_keys": "quantize_kvcache ar_cache_axis_order use_ragged_attention",
    "inference/test_decode.py::test_the_microbenchmark": "inference_benchmark_test inference_microbenchmark_loop_iters",
    "parallel/test_agreement.py::test_joining_is_skipped": "skip_jax_distributed_system",
    "parallel/test_hosts.py::test_an_absent_peer": "jax_distributed_initialization_timeout",
    "parallel/test_mesh.py::test_a_physical_axis": "allow_split_physical_axes",
    "planning/test_compile.py::test_the_compilation_cache": "jax_cache_dir jax_debug_log_modules",
    "serving/test_app.py::test_a_bad_request": "serve_api_key serve_max_queue serve_max_body_bytes",
    "serving/test_app.py::test_a_full_queue": "serve_slots",
    "serving/test_app.py::test_warm_up": "serve_host serve_port enable_model_warmup enable_jax_profiler",
    "store/test_divergence.py::test_checkify": "max_checkify",
    "store/test_hosts.py::test_a_signal_to_either_host": "enable_single_replica_ckpt_restoring",
    "store/test_manager.py::test_steps_go_on_during_a_save": "async_checkpointing",
    "store/test_manager.py::test_the_storage_keys": "checkpoint_storage_target_data_file_size_bytes "
    "checkpoint_storage_use_zarr3",
    "telemetry/test_goodput.py::test_a_resumed_run": "goodput_upload_interval_seconds step_deviation_interval_seconds",
    "telemetry/test_sinks.py::test_prometheus_listens": "prometheus_port",
    "telemetry/test_watchdog.py::test_a_hang_dumps": "collect_stack_trace",
}
WATCHER_OF = {key: test for test, keys in WATCHED.items() for key in keys.split()}
# Python runs this first in every process that has its folder on PYTHONPATH.
IGNORING = """
from MaxText.pyconfig import config, files

typed = config._typed_sections
config._typed_sections = lambda keys: typed(keys | {{"{key}": files.defaults()["{key}"]}})
"""


def other_value(key, context=()):
    now = kit.config(**dict(context)).flat(secrets=True)[key]
    annotation = OWNERS[key].model_fields[key].annotation
    if key in VALUES:
        return VALUES[key]
    if isinstance(now, bool):
        return not now
    if typing.get_origin(annotation) is typing.Literal:
        return next(value for value in reversed(typing.get_args(annotation)) if value != now)
    if isinstance(now, int):
        return 2 * now if now > 0 else 2
    if isinstance(now, float):
        return now / 2 if now > 0 else 0.5
    return ["other"] if isinstance(now, list) else "other"


@pytest.fixture(scope="module")
def has_effect(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledger")
    kit.write_corpus(folder / "corpus.jsonl")
    (folder / "upper.txt").write_text("WARP and Weft, naïve " * 20)
    (folder / "chat.jsonl").write_text('{"prompt": "warp?", "completion": "weft"}')
    places = mishaps.Run(folder, folder / "corpus.jsonl").train()

    @functools.cache
    def unchanged(observe, context):
        first, second = (observe(json.loads(context), places) for _ in range(2))
        assert first == second  # Or any key would seem to have an effect.
        return first

    def check(key, observe, values, context):
        before = unchanged(observe, json.dumps(context))
        seen = (observe(context | {key: value}, places) for value in values)
        # A value of the wrong type says nothing of the key.
        return any(
            after != before and not re.search(rf"error: {key}=.*: (should|String should)", after) for after in seen
        )

    return check


def working_keys():
    for name, section in SECTIONS.items():
        for key in section.model_fields:
            if key not in {*HINTS, *REFUSED, *WATCHER_OF, *STORED_ONLY}:
                observe = OBSERVER_OF_KEY.get(key) or OBSERVER_OF_SECTION.get(name, observers.train)
                yield pytest.param(key, observe, id=key)


@pytest.mark.exhaustive(turns=8)
@pytest.mark.parametrize(("key", "observe"), list(working_keys()))
def test_changing_a_key_shows(has_effect, key, observe):
    context = next((keys for pattern, keys in CONTEXTS.items() if re.fullmatch(pattern, key)), {})
    is_auto_switch = bool in typing.get_args(OWNERS[key].model_fields[key].annotation)
    values = [True, False] if is_auto_switch else [other_value(key, context)]
    assert has_effect(key, observe, values, context)


def test_the_check_finds_a_key_that_nothing_reads(has_effect):
    assert not has_effect("serve_max_queue", observers.step, [7], {})
    assert has_effect("adam_b1", observers.step, [0.5], {})


@pytest.mark.exhaustive
@pytest.mark.peer  # Some of the watching tests are.
@pytest.mark.parametrize("key", WATCHER_OF)
def test_the_watching_test_fails_if_its_key_is_ignored(key, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(IGNORING.format(key=key))
    file, name = WATCHER_OF[key].split("::")
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    variables["PYTHONPATH"] = f"{tmp_path}:{kit.ROOT}"
    command = [sys.executable, "-m", "pytest", "-n0", "-x", "-q", "-m", "", "-k", name, f"tests/{file}"]
    result = subprocess.run(command, cwd=kit.ROOT, env=variables, capture_output=True, text=True)
    assert f"FAILED tests/{file}::{name}" in result.stdout, result.stdout[-2000:]


def test_the_watched_keys_are_few_and_their_tests_exist():
    assert len(WATCHER_OF) <= 32
    for test in WATCHED:
        file, name = test.split("::")
        assert f"def {name}" in (kit.ROOT / "tests" / file).read_text(), test


def test_only_google_hosted_services_are_refused_and_each_names_an_alternative():
    assert len(REFUSED) == 7
    for key in REFUSED:
        assert re.search("vertex|pathways|replicator|single_controller", key)
        with pytest.raises(Refusal, match=f"{key} cannot be changed.*; (use|point|start) "):
            kit.config(**{key: other_value(key)})


def test_each_of_the_few_hints_is_announced():
    assert len(HINTS) <= 15
    for key in HINTS:
        assert [hint.split()[0] for hint in kit.config(**{key: other_value(key)}).hints()] == [key]
