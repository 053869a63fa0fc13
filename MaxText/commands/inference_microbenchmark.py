"""Time prefill at several prompt lengths, and one step of generation.

maxloom inference_microbenchmark run_name=demo inference_microbenchmark_prefill_lengths=64,128 per_device_batch_size=8
"""

import json
import statistics
import timeit
from collections.abc import Callable
from typing import Any

from etils import epath

from MaxText import console
from MaxText.errors import Refusal
from MaxText.inference.engine import Generation
from MaxText.parallel import hosts
from MaxText.pyconfig import Request
from MaxText.run.config import config_for_trained
from MaxText.run.trained.model import Loaded


def run(request: Request) -> None:
    config = config_for_trained(request)
    keys, results = config.serve, _metadata(config.serve.inference_metadata_file)
    if keys.inference_benchmark_test:
        config = config.replace(skip_jax_distributed_system=True)
    model, repeats = Loaded(config), keys.inference_microbenchmark_loop_iters
    slots, stages = model.slots(config), keys.inference_microbenchmark_stages.split(",")
    engine = model.engine(config, slots)

    def measure(stage: str, size: int, work: Callable[[], None]) -> dict[str, float]:
        work()  # Compiles.
        seconds = statistics.median(timeit.repeat(work, number=1, repeat=repeats))
        console.say(f"{stage} of {size} tokens: {1000 * seconds:.2f} ms, {size / seconds:,.1f} tokens/s")
        return {"tokens": size, "repeats": repeats, "milliseconds": 1000 * seconds, "tokens_per_second": size / seconds}

    if "prefill" in stages:
        results["prefill"] = [
            measure("prefill", length, lambda length=length: engine.admit(Generation([0] * length, 1)))  # type: ignore[misc]
            for length in map(int, keys.inference_microbenchmark_prefill_lengths.split(","))
        ]
    if "generate" in stages:
        for _ in range(slots):
            engine.admit(Generation([0] * config.decode.max_prefill_predict_length, repeats + 2))
        results["generate"] = measure("a generation step", slots, engine.step) | {"cache_bytes": engine.cache_bytes}
    if keys.inference_microbenchmark_log_file_path and hosts.is_first():
        file = epath.Path(keys.inference_microbenchmark_log_file_path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(results, indent=2))


def _metadata(path: str) -> dict[str, Any]:
    try:
        return {"metadata": json.loads(epath.Path(path).read_bytes())} if path else {}
    except (OSError, ValueError) as error:
        raise Refusal(f"inference_metadata_file={path} cannot be read as JSON: {error}.") from None
