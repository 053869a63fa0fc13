"""Goodput under faults: python benchmarks/goodput.py [--minutes 20] [--fault-seconds 120] [--processes 2]

A tiny model trains on several processes, and meets a fault at a fixed interval: a kill of the last process, a
preemption, a kill of the first, and a frozen process, in turn. As JobSet does, this script ends the other processes
once one has failed, and starts the job again. Each step sleeps for a while, as if an accelerator ran it.
"""

import argparse
import itertools
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from etils import epath

from MaxText.telemetry.files import EVENTS, METRICS, read_records
from MaxText.telemetry.goodput import Goodput

_FAULTS = [(-1, signal.SIGKILL), (0, signal.SIGTERM), (0, signal.SIGKILL), (-1, signal.SIGSTOP)]
_PACE = """
import time

import jax
import numpy as np

def wait(value):
    time.sleep(0.25)
    return np.float32(0)

def slow_loss(output, batch):
    value = jax.lax.stop_gradient(output.cross_entropy.sum())
    return output.cross_entropy + jax.pure_callback(wait, jax.ShapeDtypeStruct((), np.float32), value)

def register(plugin):
    plugin.set_objective(lambda keys: slow_loss)
"""
_KEYS = {
    "run_name": "run",
    "tokenizer_type": "bytes",
    "vocab_size": 264,
    "base_emb_dim": 64,
    "base_mlp_dim": 128,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 4,
    "head_dim": 16,
    "base_num_decoder_layers": 1,
    "max_target_length": 64,
    "per_device_batch_size": 4,
    "learning_rate": 0.003,
    "dtype": "float32",
    "steps": 1_000_000,
    "checkpoint_period_seconds": 4,
    "max_num_checkpoints_to_keep": 2,
}


def start_job(folder: Path, count: int) -> list[subprocess.Popen[bytes]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    keys = _KEYS | {"base_output_directory": folder, "grain_train_files": folder / "corpus.jsonl"}
    keys["plugins"] = folder / "pace.py"
    command = [sys.executable, "-m", "MaxText", "train", *(f"{key}={value}" for key, value in keys.items())]
    variables = os.environ | {"JAX_COORDINATOR_ADDRESS": address, "JAX_PROCESS_COUNT": str(count)}
    with open(folder / "log", "ab") as log:
        return [
            subprocess.Popen(command, env=variables | {"JOB_COMPLETION_INDEX": str(rank)}, stdout=log, stderr=log)
            for rank in range(count)
        ]


def wait_for_end(job: list[subprocess.Popen[bytes]]) -> None:
    """Waits until one process has ended, and ends the others."""
    while all(process.poll() is None for process in job):
        time.sleep(0.05)
    for process in job:
        process.kill()
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--fault-seconds", type=float, default=120)
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="goodput-"))
    print(f"The run and its log are in {folder}", flush=True)
    (folder / "pace.py").write_text(_PACE)
    sources = sorted(Path(os.__file__).parent.glob("*.py"))[:40]
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": path.read_text()}) + "\n" for path in sources))

    began = time.monotonic()
    end = began + 60 * options.minutes
    faults = itertools.cycle(_FAULTS)
    fault_time = began + options.fault_seconds / 2
    job = start_job(folder, options.processes)
    try:
        while fault_time < end:
            time.sleep(max(fault_time - time.monotonic(), 0))
            victim, number = next(faults)
            job[victim].send_signal(number)
            wait_for_end(job)
            print(
                f"{number.name} to process {victim}: the job ended {time.monotonic() - fault_time:.1f} s later",
                flush=True,
            )
            job = start_job(folder, options.processes)
            fault_time += options.fault_seconds
        time.sleep(max(end - time.monotonic(), 0))
    finally:
        job[0].terminate()
        wait_for_end(job)
    report(epath.Path(folder) / "run")


def report(run: epath.Path) -> None:
    events = read_records(run / EVENTS)
    to_first_step = [
        start["seconds"] + step["time"] - start["time"]
        for start, step in itertools.pairwise(event for event in events if event["event"] in ("start", "step"))
        if (start["event"], step["event"]) == ("start", "step")
    ][1:]
    steps = [record["step"] for record in read_records(run / METRICS)]
    assert steps == list(range(len(steps))), "A step is missing or repeated."
    print(Goodput.of(events).summary())
    print(
        f"{len(to_first_step)} restarts ended their first step after {statistics.median(to_first_step):.1f} s, "
        f"and at most {max(to_first_step):.1f} s. {len(steps):,} steps were kept."
    )


if __name__ == "__main__":
    main()
