"""The data loader's speed on one core, and its memory and resume time at ten times the corpus.

python benchmarks/loader.py [--megabytes 4] [--length 2048] [--tokenizer assets/tokenizer.demo]

The corpus is Python's standard library in documents of about 2,000 characters, repeated. Times are CPU seconds of
the whole process, so all of the loader's threads count. Each case runs in a process of its own.
"""

import argparse
import glob
import importlib
import itertools
import json
import multiprocessing
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from MaxText import console, pyconfig  # noqa: E402
from MaxText.data.batch import HostShard  # noqa: E402
from MaxText.run.inputs.loader import find_tokenizer, open_data  # noqa: E402

ROWS = 8
REPEATS = 3
BUFFER_SEQUENCES = 64


def write_corpus(path: Path, size: int) -> None:
    files = sorted(glob.glob(f"{sysconfig.get_path('stdlib')}/*.py"))
    text = "".join(Path(file).read_text(encoding="utf-8") for file in files)
    starts = itertools.cycle(range(0, len(text), 2000))
    with open(path, "w") as file:
        for start in itertools.islice(starts, size // 2000):
            file.write(json.dumps({"text": text[start : start + 2000]}) + "\n")


def configure(keys: dict) -> pyconfig.Config:
    console.mute()
    return pyconfig.load(pyconfig.Request(overrides=keys))


def own_memory() -> float:
    """Returns the process's memory in MiB, without mapped files: those belong to the system's page cache."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def read_an_epoch(keys: dict) -> dict:
    """Returns the speed, the peak memory, and a state from the middle of the epoch."""
    source = open_data(configure(keys | {"num_epoch": 1})).train
    importlib.import_module("grain")  # A run pays for that once, and it is no part of the loader's speed.
    started = time.process_time()
    memory = own_memory()
    middle = None
    for number, (_, state, metrics, ended) in enumerate(source.batches(HostShard.whole(ROWS))):
        if ended:
            break
        if not middle and metrics["data/passes"] > 0.5:
            middle = state
        if number % 32 == 0:
            memory = max(memory, own_memory())
    return {"speed": metrics["data/tokens"] / (time.process_time() - started), "memory": memory, "state": middle}


def resume(keys: dict, state: dict) -> tuple[float, float]:
    """Returns the seconds to open the data, which hashes up to 512 MiB of it, and from there to the next batch."""
    config = configure(keys | {"num_epoch": 1, "grain_worker_count": 0})
    importlib.import_module("grain")
    started = time.process_time()
    source = open_data(config).train
    opened = time.process_time()
    next(source.batches(HostShard.whole(ROWS), [state]))
    return opened - started, time.process_time() - opened


def bare_and_streamed(keys: dict) -> tuple[float, float]:
    """Returns the speeds of the tokenizer on parsed texts and of a stream. They alternate, to meet the same machine."""
    encode = find_tokenizer(configure(keys)).inner.encode
    speeds = []
    texts = [json.loads(line)["text"] for line in Path(keys["grain_train_files"]).read_text().splitlines()]
    for _ in range(REPEATS):
        started = time.process_time()
        tokens = sum(len(ids) for first in range(0, len(texts), 64) for ids in encode(texts[first : first + 64]))
        speeds.append((tokens / (time.process_time() - started), read_an_epoch(keys)["speed"]))
    return max(bare for bare, _ in speeds), max(streamed for _, streamed in speeds)


def alone(work: object, *arguments: object) -> object:
    """Calls `work` in a process of its own, so that its memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=4, help="size of the smaller corpus")
    parser.add_argument("--length", type=int, default=2048, help="max_target_length")
    parser.add_argument("--tokenizer", default=str(ROOT / "assets" / "tokenizer.demo"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        usual = {"base_output_directory": folder, "tokenizer_path": options.tokenizer, "vocab_size": 2**20}
        usual |= {"max_target_length": options.length, "shuffle_buffer_size": BUFFER_SEQUENCES}
        print(f"{'':10}{'corpus':>10}{'tokens/s':>14}{'memory':>12}{'open':>10}{'resume':>10}")
        for scale in (1, 10):
            size = options.megabytes * scale
            path = Path(folder) / f"{scale}.jsonl"
            write_corpus(path, int(size * 1e6))
            for name, cached in {"cached": True, "streamed": False}.items():
                keys = usual | {"grain_train_files": str(path), "token_cache": cached}
                open_data(configure(keys))
                read = alone(read_an_epoch, keys)
                opening, resuming = alone(resume, keys, read["state"])
                print(
                    f"{name:10}{size:7g} MB{read['speed']:14,.0f}{read['memory']:8.0f} MiB"
                    f"{opening:8.3f} s{resuming:8.3f} s"
                )
        bare, streamed = alone(bare_and_streamed, keys | {"grain_train_files": f"{folder}/1.jsonl"})
        print(f"bare tokenizer: {bare:,.0f} tokens/s; streaming: {streamed:,.0f} tokens/s, {streamed / bare:.0%} of it")


if __name__ == "__main__":
    main()
