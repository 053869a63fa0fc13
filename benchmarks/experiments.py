"""Measures whether the small runs can be trusted, and what a sweep saves.

    python benchmarks/experiments.py sweep            # 12 trials against 12 commands: wall and CPU time
    python benchmarks/experiments.py kills compare noise mixture forecast --folder kept

Only `sweep` is a timing, and needs a quiet machine. The others are about losses, and take minutes of one core each.
With --folder, a second call goes on where the first has stopped. `noise` finds Shakespeare through REFERENCE_DATA.
"""

import argparse
import json
import os
import random
import resource
import shlex
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import yaml

CONFIG = "projects/decide"
MAXLOOM = [sys.executable, "-m", "MaxText"]
RATES = [2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2, 8e-2]
TINY = ["steps=20", "max_eval_tokens=4096", "grain_train_files={stdlib}/[a-c]*.py", "eval_holdout_fraction=0.2"]
TINY += ["tokenizer_type=bytes"]
PLAIN: dict[str, Any] = {"tokenizer_type": "bytes", "vocab_size": 264, "dtype": "float32", "max_target_length": 32}
PLAIN |= {"base_emb_dim": 32, "base_num_query_heads": 2, "base_num_kv_heads": 2, "head_dim": 16, "base_mlp_dim": 96}
PLAIN |= {"base_num_decoder_layers": 2, "per_device_batch_size": 16, "steps": 150, "eval_interval": 150}
PLAIN |= {"enable_checkpointing": False}
# Debian's vim-runtime and linux-libc-dev bring the last two.
SOURCES = {
    "python": (sysconfig.get_path("stdlib"), "*.py"),
    "prose": ("/usr/share/vim", "*/doc/*.txt"),
    "c": ("/usr/include/linux", "*.h"),
}
PIECE_CHARS = 2000
HELD_OUT_PIECES = 60


def sweep(folder: Path) -> None:
    """Each side has a compilation cache of its own, which starts empty, and which the separate commands share."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        keys = [CONFIG, *TINY, f"base_output_directory={scratch}"]
        grid = [f"sweep={{learning_rate: {RATES}}}", "sweep_seeds=2"]
        together = _timed([["sweep", *keys, *grid, "run_name=S", f"jax_cache_dir={scratch}/one"]])
        seeds = [[f"init_weights_seed={seed}", f"data_shuffle_seed={seed}", "eval_holdout_seed=0"] for seed in (0, 1)]
        keys.append(f"jax_cache_dir={scratch}/other")
        apart = _timed(
            [
                ["train", *keys, *own, f"learning_rate={rate}", f"run_name={rate}-{seed}"]
                for rate in RATES
                for seed, own in enumerate(seeds)
            ]
        )
    for name, one, twelve in zip(("wall", "CPU"), together, apart, strict=True):
        print(f"{name} time: the sweep {one:.1f} s, 12 commands {twelve:.1f} s, ratio {one / twelve:.2f}")


def kills(folder: Path) -> None:
    keys = ["sweep", CONFIG, *TINY, f"sweep={{learning_rate: {RATES}}}", "sweep_seeds=2", "checkpoint_period=8"]
    keys.append(f"base_output_directory={folder}")
    for sign in (f"learning_rate={RATES[1]}/seed=1/checkpoints/8", f"learning_rate={RATES[4]}/seed=0/config.yml"):
        with subprocess.Popen([*MAXLOOM, *keys, "run_name=killed"], stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not (folder / "killed" / sign).exists():
                time.sleep(0.005)
            process.kill()
        print(f"ended by signal {-process.returncode}, once {sign} was there")
    tables = []
    for name in ("killed", "unbroken"):
        _run([*keys, f"run_name={name}"])
        tables.append((folder / name / "results.csv").read_text())
    rows = len(tables[0].splitlines()) - 1
    print(f"{rows} trials; the two tables are {'equal' if len(set(tables)) == 1 else 'NOT equal'}")


def compare(folder: Path) -> None:
    from MaxText import api

    place = {"base_output_directory": str(folder)}
    keys = place | {"steps": 120, "max_eval_tokens": 16384}
    losses = [row["loss"] for row in api.sweep(CONFIG, **keys, run_name="seeds", sweep_seeds=40)]
    api.sweep(CONFIG, **keys, run_name="low", sweep_seeds=3, learning_rate=5e-3)
    pairs = [[f"seeds/seed={2 * pair}", f"seeds/seed={2 * pair + 1}"] for pair in range(20)]
    winners = sum(api.compare(compare_runs=pair, **place)["verdict"] != "unclear" for pair in pairs)
    single = [api.compare(compare_runs=[f"low/seed={seed}", f"seeds/seed={seed + 3}"], **place) for seed in range(3)]
    folders = api.compare(compare_runs=["low", "seeds/seed=[0-2]"], **place)
    print(f"\n40 seeds: loss {statistics.mean(losses):.4f}, deviation {statistics.stdev(losses):.4f}")
    print(f"20 pairs that differ in their seeds: {winners} winner(s)")
    for title, result in [*(("one run", own) for own in single), ("three runs", folders)]:
        print(f"A has a quarter of the learning rate, {title} a side: {_verdict(result)}")


def noise(folder: Path) -> None:
    """Plain AdamW on bytes, whose seeds differ more. The first nine tenths of the text are trained on."""
    from MaxText import api

    text = (Path(os.environ["REFERENCE_DATA"]) / "data" / "tinyshakespeare.txt").read_text()
    end = len(text) * 9 // 10
    (folder / "train.txt").write_text(text[:end])
    (folder / "unseen.txt").write_text(text[end : end + 16000])
    place = {"base_output_directory": str(folder)}
    keys = place | {"grain_train_files": folder / "train.txt", "grain_eval_files": folder / "unseen.txt"}
    rows = api.sweep(**PLAIN | keys, run_name="plain", sweep={"learning_rate": [0.0025, 0.01]}, sweep_seeds=10)
    low, high = ([f"plain/{row['run']}" for row in own] for own in (rows[:10], rows[10:]))

    def verdicts(first: Sequence[str], second: Sequence[str]) -> list[str]:
        return [api.compare(compare_runs=pair, **place)["verdict"] for pair in zip(first, second, strict=True)]

    same = verdicts(low + high, low[1:] + low[:1] + high[1:] + high[:1])
    other = verdicts(low, high[1:] + high[:1])
    for own in (rows[:10], rows[10:]):
        losses = [row["loss"] for row in own]
        print(f"10 seeds: loss {statistics.mean(losses):.4f}, deviation {statistics.stdev(losses):.4f}")
    print(f"20 pairs that differ in their seeds: {20 - same.count('unclear')} winner(s)")
    print(f"10 pairs in which A has a quarter of the learning rate: B wins {other.count('B')}")


def mixture(folder: Path) -> None:
    """There are three sources, and an evaluation set from each of the first two."""
    from MaxText import api

    texts = {name: _write_source(folder, name) for name in SOURCES}
    place = {"base_output_directory": str(folder)}
    keys: dict[str, Any] = place | {"grain_train_files": "", "eval_holdout_fraction": 0, "max_eval_tokens": 32768}
    keys["eval_sets"] = [{"name": name, "files": str(folder / f"{name}-unseen.jsonl")} for name in ("python", "prose")]

    def weighted(weights: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"name": name, "files": str(folder / f"{name}.jsonl"), "weight": weights[name]} for name in SOURCES]

    equal = weighted(dict.fromkeys(SOURCES, 1))
    api.sweep(CONFIG, **keys, run_name="search", data_mixture=equal, sweep_mixtures=8)
    proposal = yaml.safe_load((folder / "search" / "mixture.yml").read_text())
    cut = sentencepiece.SentencePieceProcessor(proposal["tokenizer_path"])
    natural = weighted({name: sum(map(len, cut.encode(pieces))) for name, pieces in texts.items()})
    keys |= {"sweep_seeds": 3, "init_weights_seed": 1, "data_shuffle_seed": 1}  # Not the seed of the search.
    for name, weights in {"proposed": proposal["data_mixture"], "equal": equal, "natural": natural}.items():
        api.sweep(CONFIG, **keys, run_name=name, **proposal | {"data_mixture": weights})
    results = {name: api.compare(compare_runs=[name, "proposed"], **place) for name in ("equal", "natural")}
    for name, result in results.items():
        print(f"A has {name} weights, B the proposed: {_verdict(result)}")


def forecast(folder: Path) -> None:
    """The tutorial's ladder, and then its command."""
    written = folder / "forecast.json"
    keys = ["ladder_flops=[1e11,2e11,4e11,8e11]", "target_flops=8e12", f"forecast_output_file={written}"]
    _run(["forecast", CONFIG, "run_name=ladder", f"base_output_directory={folder}", *keys])
    result = json.loads(written.read_text())
    print(f"forecast: {result['loss']:.4f}, within {result['interval']}", flush=True)
    _run(shlex.split(result["command"])[1:])
    last = json.loads((folder / "ladder-target" / "metrics.jsonl").read_text().splitlines()[-1])
    loss = last["eval/avg_loss"]
    print(f"measured: {loss:.4f}; the forecast is off by {result['loss'] / loss - 1:+.2%}")


def _write_source(folder: Path, name: str) -> list[str]:
    """Cuts a source's files into pieces, holds some out, and returns the others."""
    root, pattern = SOURCES[name]
    texts = [file.read_text(errors="replace") for file in sorted(Path(root).glob(pattern))]
    if not texts:
        sys.exit(f"{root}/{pattern} has no files. Install Debian's vim-runtime and linux-libc-dev.")
    pieces = [text[start : start + PIECE_CHARS] for text in texts for start in range(0, len(text), PIECE_CHARS)]
    random.Random(0).shuffle(pieces)
    for file, own in {f"{name}-unseen": pieces[:HELD_OUT_PIECES], name: pieces[HELD_OUT_PIECES:]}.items():
        if not (path := folder / f"{file}.jsonl").exists():
            path.write_text("".join(json.dumps({"text": piece}) + "\n" for piece in own))
    return pieces[HELD_OUT_PIECES:]


def _verdict(result: dict[str, Any]) -> str:
    low, high = result["interval"]
    return f"B minus A {result['difference']:+.4f} ({low:+.4f} to {high:+.4f}), verdict {result['verdict']}"


def _run(arguments: Sequence[str]) -> None:
    subprocess.run([*MAXLOOM, *arguments], check=True, stdout=subprocess.DEVNULL)


def _timed(commands: Sequence[Sequence[str]]) -> tuple[float, float]:
    """Returns the wall and the CPU seconds of some commands, one after another."""
    began = time.perf_counter()
    spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for arguments in commands:
        _run(arguments)
    return time.perf_counter() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - spent


def main() -> None:
    measurements = {each.__name__: each for each in (sweep, kills, compare, noise, mixture, forecast)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurements", nargs="+", choices=measurements)
    parser.add_argument("--folder", type=Path, help="where the runs are kept; by default they are removed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.measurements:
            measurements[name](folder)


if __name__ == "__main__":
    main()
