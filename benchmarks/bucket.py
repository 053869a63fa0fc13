"""How long a run waits for Megatron tokens in a slow bucket that fails now and then. It needs the tests' peers.

python benchmarks/bucket.py [--steps 120] [--latency 0.05] [--failing 0.02]

The bucket is the tests' emulator on loopback. The model is tiny, and a plug-in makes each step last a second.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests import buckets, kit  # noqa: E402
from tests.data import samples  # noqa: E402

ROWS = 16
LENGTH = 32  # Short, so that the step itself takes next to no time.
PLUGIN = """
import time

def register(plugin):
    plugin.add_callback(lambda keys: lambda event: time.sleep(1))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--latency", type=float, default=0.05, help="seconds for each request")
    parser.add_argument("--failing", type=float, default=0.02, help="share of the requests that get a 503")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, buckets.serving(Path(name)) as bucket:
        folder = Path(name)
        rng = np.random.default_rng(0)
        documents = [rng.integers(264, size=size).tolist() for size in rng.integers(2, 40, 100_000)]
        samples.write(folder / "data", "megatron", 8, documents)
        for path in (folder / "data").iterdir():
            bucket.files.pipe_file(f"looms/data/{path.name}", path.read_bytes())
        (folder / "slow.py").write_text(PLUGIN)
        shape = {"per_device_batch_size": ROWS, "max_target_length": LENGTH, "steps": options.steps}
        keys = kit.run_keys(folder, grain_train_files=folder / "data", **shape)
        bucket.maxloom("train", keys | {"run_name": "local"})

        bucket.latency = options.latency
        bucket.failing_share = options.failing
        remote = {"base_output_directory": "gs://looms/runs", "grain_train_files": "gs://looms/data"}
        bucket.maxloom("train", keys | remote | {"plugins": folder / "slow.py"})
        bucket.download("runs/run", folder / "run")

        events = map(json.loads, (folder / "run" / "events.jsonl").read_text().splitlines())
        steps = [event for event in events if event["event"] == "step"]
        waited = sum(step["input_wait"] for step in steps)
        print(f"waited for input: {waited:.2f} s of {steps[-1]['time'] - steps[0]['time']:.0f} s")
        print(f"requests: {bucket.answers.total():,}, of which {bucket.answers[503]} failed")
        print(f"the losses are those of a local run: {kit.metric(folder / 'run') == kit.metric(folder / 'local')}")


if __name__ == "__main__":
    main()
