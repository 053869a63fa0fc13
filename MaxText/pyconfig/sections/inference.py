"""Generating text, from a command or a server."""

from typing import Literal

from MaxText.pyconfig.section import (
    Count,
    Float,
    NonNegative,
    Positive,
    Section,
    unbuilt,
)


class DecodeKeys(Section):
    prompt: str
    prompts_file: str
    max_prefill_predict_length: Positive
    decode_sampling_strategy: Literal["greedy", "weighted", "nucleus", "topk"]
    decode_sampling_nucleus_p: Float
    decode_sampling_top_k: Count
    decode_sampling_temperature: NonNegative
    decode_seed: Count
    decode_stop_strings: tuple[str, ...]
    decode_stream: bool
    autoregressive_decode_assert: str
    load_from_prefill_dir: bool
    prefill_cache_dir: str
    hf_model_path: str
    quantize_kvcache: bool
    kv_quant_axis: Literal["", "dkv", "heads_and_dkv"]
    kv_quant_dtype: str
    stack_prefill_result_cache: bool
    prefill_cache_axis_order: str
    ar_cache_axis_order: str
    compute_axis_order: str
    reshape_q: bool
    use_ragged_attention: bool
    ragged_block_size: Positive

    refused = unbuilt(
        "prompts_file decode_stop_strings decode_stream load_from_prefill_dir prefill_cache_dir hf_model_path "
        "quantize_kvcache kv_quant_axis kv_quant_dtype stack_prefill_result_cache prefill_cache_axis_order "
        "ar_cache_axis_order compute_axis_order reshape_q use_ragged_attention ragged_block_size"
    )


class ServeKeys(Section):
    serve_host: str
    serve_port: Count
    serve_api_key: str
    serve_slots: Positive
    serve_max_queue: Positive
    serve_max_body_bytes: Positive
    inference_server: str
    enable_model_warmup: bool
    enable_jax_profiler: bool
    jax_profiler_port: Positive
    inference_benchmark_test: bool
    inference_microbenchmark_prefill_lengths: str
    inference_microbenchmark_stages: str
    inference_microbenchmark_loop_iters: Positive
    inference_microbenchmark_log_file_path: str
    inference_metadata_file: str

    refused = unbuilt(
        "serve_host serve_port serve_api_key serve_slots serve_max_queue serve_max_body_bytes "
        "inference_server enable_model_warmup enable_jax_profiler jax_profiler_port inference_benchmark_test "
        "inference_microbenchmark_prefill_lengths inference_microbenchmark_stages "
        "inference_microbenchmark_loop_iters inference_microbenchmark_log_file_path inference_metadata_file"
    )
    secrets = ("serve_api_key",)
