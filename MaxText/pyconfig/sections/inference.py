"""Generating text, from a command or a server."""

import re
from typing import Annotated, Literal

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    Count,
    CountOrUnset,
    Float,
    NonNegative,
    Positive,
    Section,
    Seed,
    Trait,
    Without,
)
from MaxText.pyconfig.usage import needs


class DecodeKeys(Section):
    """Prompts, sampling and the KV cache."""

    traits = {Trait.PER_CALL}

    prompt: Annotated[str, Without(Trait.PER_CALL)]
    prompts_file: Annotated[str, Without(Trait.PER_CALL)]
    system_prompt: Annotated[str, Without(Trait.PER_CALL)]
    max_prefill_predict_length: Positive
    max_new_tokens: CountOrUnset
    decode_sampling_strategy: Literal["greedy", "weighted", "nucleus", "topk"]
    decode_sampling_nucleus_p: Float
    decode_sampling_top_k: Count
    decode_sampling_temperature: NonNegative
    decode_seed: Seed
    decode_stop_strings: tuple[str, ...]
    decode_stream: Annotated[bool, Without(Trait.PER_CALL)]
    autoregressive_decode_assert: Annotated[str, Without(Trait.PER_CALL)]
    load_from_prefill_dir: Annotated[bool, needs("prefill_cache_dir")]
    prefill_cache_dir: str
    hf_model_path: Annotated[str, Without(Trait.PER_CALL)]
    quantize_kvcache: bool
    kv_quant_axis: Annotated[Literal["dkv", "heads_and_dkv"], needs("quantize_kvcache")]
    kv_quant_dtype: Annotated[Literal["int8", "int4", "fp8"], needs("quantize_kvcache")]
    stack_prefill_result_cache: bool
    prefill_cache_axis_order: str
    ar_cache_axis_order: str
    compute_axis_order: str
    reshape_q: bool
    use_ragged_attention: bool
    ragged_block_size: Annotated[Positive, needs("use_ragged_attention")]

    hints = {
        "stack_prefill_result_cache": "a prompt's keys and values go straight into the generation cache",
        "prefill_cache_axis_order": "a prompt's keys and values go straight into the generation cache",
        "compute_axis_order": "the compiler chooses the order of the computation",
        "reshape_q": "the queries of one kv head already form a matrix",
    }

    def check(self) -> None:
        if sorted(self.ar_cache_axis_order.split(",")) != list("0123"):
            raise Refusal(f"ar_cache_axis_order={self.ar_cache_axis_order} should list 0, 1, 2 and 3, such as 0,2,1,3.")


class ServeKeys(Section):
    """The HTTP server and the inference microbenchmark."""

    serve_host: str
    serve_port: Count
    serve_api_key: str
    serve_slots: Positive
    serve_max_queue: Positive
    serve_max_body_bytes: Positive
    inference_server: str
    enable_model_warmup: bool
    enable_jax_profiler: bool
    jax_profiler_port: Annotated[Positive, needs("enable_jax_profiler")]
    inference_benchmark_test: bool
    inference_microbenchmark_prefill_lengths: str
    inference_microbenchmark_stages: str
    inference_microbenchmark_loop_iters: Positive
    inference_microbenchmark_log_file_path: str
    inference_metadata_file: str

    hints = {"inference_server": "there is one kind of server, which interleaves prefill and generation"}
    secrets = ("serve_api_key",)

    def check(self) -> None:
        lengths = self.inference_microbenchmark_prefill_lengths
        if not re.fullmatch(r"[1-9]\d*(, ?[1-9]\d*)*", lengths):
            raise Refusal(f"inference_microbenchmark_prefill_lengths={lengths} should be lengths such as 64,128.")
        stages = self.inference_microbenchmark_stages
        if not set(stages.split(",")) <= {"prefill", "generate"}:
            raise Refusal(f"inference_microbenchmark_stages={stages} should be prefill, generate or prefill,generate.")
