"""Time prefill at several prompt lengths, and one step of generation.

maxloom inference_microbenchmark run_name=demo inference_microbenchmark_prefill_lengths=64,128 per_device_batch_size=8
"""

import json
import statistics
import timeit
from collections.abc import Callable
from typing import Any

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.inference.engine import Engine, Generation
from MaxText.inference.model import LoadedModel
from MaxText.parallel import hosts
from MaxText.pyconfig import Request
from MaxText.store.implied_keys import config_for_trained

MAIN_KEYS = (
    "run_name",
    "load_parameters_path",
    "inference_microbenchmark_prefill_lengths",
    "inference_microbenchmark_stages",
    "per_device_batch_size",
)


def run(request: Request) -> None:
    config = config_for_trained(request)
    keys = config.serve
    results = _metadata(keys.inference_metadata_file)
    if path := keys.inference_microbenchmark_log_file_path:
        storage.check_replaceable(
            storage.as_named(path), "inference_microbenchmark_log_file_path", rb'{\n.*"(prefill|generate)"'
        )
    if keys.inference_benchmark_test:
        config = config.replace(skip_jax_distributed_system=True)
    model = LoadedModel(config)
    slots = model.slots(config)
    engine = model.engine(config, slots)
    repeats = keys.inference_microbenchmark_loop_iters
    stages = keys.inference_microbenchmark_stages.split(",")

    if "prefill" in stages:
        lengths = [int(length) for length in keys.inference_microbenchmark_prefill_lengths.split(",")]
        results["prefill"] = [_time_prefill(engine, length, repeats) for length in lengths]
    if "generate" in stages:
        results["generate"] = _time_generation(engine, slots, config.decode.max_prefill_predict_length, repeats)
    if keys.inference_microbenchmark_log_file_path and hosts.is_first():
        file = storage.as_named(keys.inference_microbenchmark_log_file_path)
        storage.make_folder(file.parent)
        file.write_text(json.dumps(results, indent=2))


def _time_prefill(engine: Engine, length: int, repeats: int) -> dict[str, float]:
    return _time("prefill", length, repeats, lambda: engine.admit(Generation([0] * length, max_new_tokens=1)))


def _time_generation(engine: Engine, slots: int, prompt_length: int, repeats: int) -> dict[str, float]:
    for _ in range(slots):
        # One token comes from the prefill, and one from the step that compiles.
        engine.admit(Generation([0] * prompt_length, max_new_tokens=repeats + 2))
    return _time("a generation step", slots, repeats, engine.step) | {"cache_bytes": engine.cache_bytes}


def _time(stage: str, tokens: int, repeats: int, work: Callable[[], None]) -> dict[str, float]:
    """Prints and returns the median time of `work`, which handles this many tokens."""
    work()  # Compiles.
    seconds = statistics.median(timeit.repeat(work, number=1, repeat=repeats))
    console.say(f"{stage} of {tokens} tokens: {1000 * seconds:.2f} ms, {tokens / seconds:,.1f} tokens/s")
    return {"tokens": tokens, "repeats": repeats, "milliseconds": 1000 * seconds, "tokens_per_second": tokens / seconds}


def _metadata(path: str) -> dict[str, Any]:
    try:
        return {"metadata": json.loads(storage.as_named(path).read_bytes())} if path else {}
    except (OSError, ValueError) as error:
        raise Refusal(f"inference_metadata_file={path} cannot be read as JSON: {error}.") from None
