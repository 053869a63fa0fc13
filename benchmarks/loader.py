"""The data loader's speed on one core, and its memory and resume time at ten times the corpus.

python benchmarks/loader.py [--only nanogpt,mds] [--megabytes 4] [--length 2048] [--tokenizer assets/tokenizer.demo]

The corpus is Python's standard library in documents of about 2,000 characters, repeated. Token files have its ids.
`cached` and `streamed` are JSONL with the tokenizer. The other formats of text are streamed with one token for each
byte, so that no tokenizer hides the reader's cost. Times are CPU seconds of the whole process, so all of the loader's
threads count. Each case runs in a process of its own.
"""

import argparse
import importlib
import json
import multiprocessing
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks import corpora  # noqa: E402
from MaxText import console, pyconfig  # noqa: E402
from MaxText.data.batch import HostShard  # noqa: E402
from MaxText.data.build.loaders import open_data  # noqa: E402
from MaxText.store.tokenizers import TokenizerChoice  # noqa: E402

ROWS = 8
REPEATS = 3
BUFFER_SEQUENCES = 64
WITH_TOKENIZER = {"cached": True, "streamed": False}  # Whether each has the token cache.
CASES = [*WITH_TOKENIZER, *corpora.OF_IDS, *corpora.OF_TEXT]


def configure(keys: dict) -> pyconfig.Config:
    console.mute()
    return pyconfig.load(pyconfig.Request(overrides=keys))


def own_memory() -> float:
    """Returns the process's memory in MiB, without mapped files: those belong to the system's page cache."""
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 2**20


def prepare_process(keys: dict) -> pyconfig.Config:
    """A run pays for these imports once, and they are no part of the loader's speed or memory."""
    for name in ("grain", "xopen", "pyarrow.parquet"):
        importlib.import_module(name)
    return configure(keys | {"num_epoch": 1})


def read_an_epoch(keys: dict) -> dict:
    """Returns the speed, the memory that the loader adds at its peak, and a state from the middle of the epoch."""
    config = prepare_process(keys)
    memory_before = own_memory()
    source = open_data(config).train
    memory = own_memory()
    has_ended = threading.Event()

    def watch_memory() -> None:
        """A peak may come and go within one batch."""
        nonlocal memory
        while not has_ended.wait(0.02):
            memory = max(memory, own_memory())

    threading.Thread(target=watch_memory, daemon=True).start()
    started = time.process_time()
    states = []
    for number, loaded in enumerate(source.batches(HostShard.whole(ROWS))):
        if loaded.ended:
            break
        if number % 16 == 0:
            states.append(loaded.state)
    speed = loaded.metrics["data/tokens"] / (time.process_time() - started)
    has_ended.set()
    added = max(memory, own_memory()) - memory_before
    return {"speed": speed, "memory": added, "state": states[len(states) // 2]}


def resume(keys: dict, state: dict) -> tuple[float, float]:
    """Returns the seconds to open the data, which hashes up to 512 MiB of it, and from there to the next batch."""
    config = prepare_process(keys | {"grain_worker_count": 0})
    started = time.process_time()
    source = open_data(config).train
    opened = time.process_time()
    next(source.batches(HostShard.whole(ROWS), [state]))
    return opened - started, time.process_time() - opened


def measure(keys: dict) -> dict:
    read = read_an_epoch(keys)
    opening, resuming = resume(keys, read["state"])
    return read | {"open": opening, "resume": resuming}


def bare_and_streamed(keys: dict) -> tuple[float, float]:
    """Returns the speeds of the tokenizer on parsed texts and of a stream. They alternate, to meet the same machine."""
    encode = TokenizerChoice(configure(keys)).found.inner.encode
    speeds = []
    (path,) = Path(keys["grain_train_files"]).iterdir()
    texts = [json.loads(line)["text"] for line in path.read_text().splitlines()]
    for _ in range(REPEATS):
        started = time.process_time()
        tokens = sum(len(ids) for first in range(0, len(texts), 64) for ids in encode(texts[first : first + 64]))
        speeds.append((tokens / (time.process_time() - started), read_an_epoch(keys)["speed"]))
    return max(bare for bare, _ in speeds), max(streamed for _, streamed in speeds)


def alone(work: Callable[..., Any], *arguments: object) -> Any:
    """Calls `work` in a process of its own, so that its memory is its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["MaxText.data.build.loaders", "grain"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(work, *arguments).result()


def write_case(name: str, folder: Path, size: int, usual: dict) -> dict:
    """Writes a case's files of about `size` bytes, and returns the keys that read them."""
    folder.mkdir()
    keys = usual | {"grain_train_files": str(folder)}
    if name in WITH_TOKENIZER:
        corpora.write_jsonl(folder / "a.jsonl", corpora.texts(size))
        return keys | {"token_cache": WITH_TOKENIZER[name]}
    if name in corpora.OF_IDS:
        tokenizer = TokenizerChoice(configure(usual)).found
        corpora.OF_IDS[name](folder, corpora.ids(size, tokenizer))
        return keys | {"token_file_separator": tokenizer.eos_id if name in corpora.WITH_SEPARATOR else "auto"}
    corpora.OF_TEXT[name](folder, corpora.texts(size))
    # Eight streams share the Parquet file's one row group.
    streams = ROWS if name == "parquet" else 1
    return keys | {"tokenizer_path": "", "tokenizer_type": "bytes", "token_cache": False, "data_streams": streams}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(CASES), help="cases, separated by commas: %(default)s")
    parser.add_argument("--megabytes", type=float, default=4, help="size of the smaller corpus")
    parser.add_argument("--length", type=int, default=2048, help="max_target_length")
    parser.add_argument("--tokenizer", default=str(ROOT / "assets" / "tokenizer.demo"))
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")

    with tempfile.TemporaryDirectory() as folder:
        usual = {"base_output_directory": folder, "tokenizer_path": options.tokenizer, "vocab_size": 2**20}
        usual |= {"max_target_length": options.length, "shuffle_buffer_size": BUFFER_SEQUENCES}
        data = Path(folder) / "data"
        print(f"{'':12}{'corpus':>10}{'tokens/s':>14}{'memory':>12}{'open':>10}{'resume':>10}")
        for name in names:
            for size in (options.megabytes, 10 * options.megabytes):
                keys = write_case(name, data, int(size * 1e6), usual)
                open_data(configure(keys))  # This builds the cache, or finds the documents' bounds.
                result = alone(measure, keys)
                print(
                    f"{name:12}{size:7g} MB{result['speed']:14,.0f}{result['memory']:8.0f} MiB"
                    f"{result['open']:8.3f} s{result['resume']:8.3f} s",
                    flush=True,
                )
                shutil.rmtree(data)
        if "streamed" in names:
            bare, streamed = alone(bare_and_streamed, write_case("streamed", data, int(options.megabytes * 1e6), usual))
            print(f"bare tokenizer: {bare:,.0f} tokens/s; streaming: {streamed:,.0f}, {streamed / bare:.0%} of it")


if __name__ == "__main__":
    main()
