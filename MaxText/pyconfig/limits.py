"""The largest values of the keys that size something. Far above any real job, they keep a typo from filling memory."""

from collections.abc import Mapping
from typing import Any

from MaxText.errors import Refusal

_BY_LIMIT = {
    2**10: (
        "gated_conv_kernel_dim",
        "gdn_chunk_size",
        "gdn_conv_kernel_dim",
        "global_parameter_scale",
        "grain_worker_count",
        "kda_conv_kernel_dim",
        "mamba_conv_kernel_dim",
        "mtp_num_layers",
        "shared_experts",
    ),
    2**12: (
        "base_num_decoder_layers",
        "first_num_dense_layers",
        "lora_rank",
        "lr_reference_layers",
        "inhomogeneous_layer_cycle_interval",
        "num_kv_shared_layers",
        "num_layers_per_pipeline_stage",
        "num_pipeline_repeats",
    ),
    2**16: (
        "base_num_kv_heads",
        "base_num_query_heads",
        "capacity_factor",
        "compile_topology_num_slices",
        "data_streams",
        "gdn_key_head_dim",
        "gdn_num_key_heads",
        "gdn_num_value_heads",
        "gdn_value_head_dim",
        "global_head_dim",
        "global_num_kv_heads",
        "head_dim",
        "hidden_size_per_layer_input",
        "indexer_head_dim",
        "indexer_n_heads",
        "kda_head_dim",
        "kda_num_heads",
        "mamba_head_dim",
        "mamba_num_groups",
        "mamba_num_heads",
        "mamba_state_dim",
        "num_experts",
        "num_pipeline_microbatches",
        "num_slices",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "serve_port",
        "serve_slots",
        "v_head_dim",
    ),
    2**20: (
        "base_emb_dim",
        "eval_per_device_batch_size",
        "gradient_accumulation_steps",
        "jax_distributed_initialization_timeout",
        "kv_lora_rank",
        "lr_reference_width",
        "make_vocab_size_divisible_by",
        "moe_latent_dim",
        "per_device_batch_size",
        "q_lora_rank",
    ),
    2**24: (
        "base_mlp_dim",
        "base_moe_mlp_dim",
        "base_shared_mlp_dim",
        "global_batch_size",
        "max_new_tokens",
        "max_prefill_predict_length",
        "max_target_length",
        "planned_devices",
        "trainable_position_size",
        "vocab_size",
        "vocab_size_per_layer_input",
    ),
    # The device counts in 32 bits, and so do the system's timers.
    2**31 - 1: (
        "chunk_attn_window_size",
        "decode_sampling_top_k",
        "heartbeat_reporting_interval_in_seconds",
        "indexer_topk",
        "lr_reference_batch_tokens",
        "lr_reference_steps",
        "rewarmup_steps",
        "sliding_window_size",
        "stack_trace_interval_seconds",
        "temperature_tuning_interval",
        "warmup_steps",
        "wsd_decay_steps",
    ),
}
LIMITS = {key: limit for limit, keys in _BY_LIMIT.items() for key in keys}


def check(keys: Mapping[str, Any]) -> None:
    for key, limit in LIMITS.items():
        if keys[key] > limit:
            raise Refusal(f"{key}={keys[key]} is above its limit of {limit:,}. Lower it.")
