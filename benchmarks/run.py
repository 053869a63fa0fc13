"""Measures maxloom beside its peers, on a quiet machine. The peers are installed on first use.

  ./setup.sh python benchmarks/run.py wide deep odd moe overhead startup generate evaluate tune scaling tpu
  ./setup.sh python benchmarks/run.py recipe quantized --text tinyshakespeare.txt
  ./setup.sh python benchmarks/run.py time-to-loss rates
  ./setup.sh python benchmarks/run.py gpu-small gpu-1b

$TORCH_PYTHON names a Python that already has torch and transformers, for `evaluate` lm-eval[hf], and for `tune` peft.
"""

import argparse
import dataclasses
import functools
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import evaluation
import generation
import texts
import time_to_loss
from contenders import HERE, maxloom, maxtext, program, pytorch, torch_python, with_maxloom
from timing import Command, Run, side_by_side
from workloads import PACKED_TEXT, RECIPE, SHAPES

from MaxText.kernels.matmul import emulates_bfloat16
from MaxText.planning.hlo import Program
from MaxText.planning.traffic import collective_bytes

Contenders = dict[str, Command]
Rounds = list[dict[str, Run]]
# A width and other keys. Each differs in one size from that at which the recipe was tuned.
OTHER_SIZES: dict[str, tuple[int, dict[str, Any]]] = {
    "2x-width": (128, {}),
    "4x-width": (256, {}),
    "4x-depth": (64, {"base_num_decoder_layers": 16}),
    "4x-batch": (64, {"per_device_batch_size": 32}),
    "4x-steps": (64, {"steps": 1600}),
}


def measure(options: argparse.Namespace, contenders: Contenders, steps_per_turn: int = 0) -> Rounds:
    return [side_by_side(contenders, steps_per_turn) for _ in range(options.rounds)]


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def show(rounds: Rounds, unit: str, figure: Callable[[Run], float], form: str = ",.1f") -> None:
    """The median and range over the rounds. A ratio is taken within each round."""
    first = next(iter(rounds[0]))
    print(f"  {'':28}{unit:32}{'first / this':24}host GiB")
    for name, run in rounds[0].items():
        figures = spread([figure(runs[name]) for runs in rounds], form)
        ratios = spread([figure(runs[first]) / figure(runs[name]) for runs in rounds], ".2f")
        loss = f"  eval loss {run.eval_loss}" if "eval after" in run.output else ""
        peak = max(runs[name].peak_gib for runs in rounds)
        print(f"  {name:28}{figures:32}{ratios:24}{peak:.2f}{loss}", flush=True)


def pythons(options: argparse.Namespace) -> dict[str, str]:
    others = {f"maxloom, other Python {n}": python for n, python in enumerate(options.python, 1)}
    return {"maxloom": sys.executable} | others


def ours(options: argparse.Namespace, keys: dict[str, Any]) -> Contenders:
    return {name: maxloom(keys, python=python) for name, python in pythons(options).items()}


def maxtext_peers(name: str, keys: dict[str, Any]) -> Contenders:
    shape = SHAPES[name]
    unrolled = {"scan_layers": False, "remat_policy": "none"}
    tuned = keys | unrolled | {"attention": "dot_product", "num_vocab_tiling": 8 if shape.vocabulary > 10000 else 4}
    if shape.experts > 1:
        return {"MaxText, best": maxtext(tuned | {"megablox": False})}
    return {"MaxText, defaults": maxtext(keys), "MaxText, best": maxtext(tuned)} if name in ("wide", "deep") else {}


def speed(options: argparse.Namespace, name: str) -> None:
    shape = SHAPES[name]
    on_gpu = name.startswith("gpu")
    dtype = "bfloat16" if on_gpu else options.dtype
    steps = 30 if on_gpu else 12
    run_keys = {"steps": steps, "dtype": dtype} | (PACKED_TEXT if options.packed else {})
    keys = shape.keys() | run_keys
    contenders = ours(options, keys)
    batches = options.folder / f"{name}.jsonl"
    if options.packed:
        side_by_side({"inspect_data": maxloom(keys | {"batches_file": batches}, "inspect_data")})
    if shape.experts > 1:
        contenders["maxloom, dense"] = maxloom(SHAPES["moe-dense"].keys() | run_keys)
    else:
        data = [f"--batches={batches}"] if options.packed else []
        contenders["torch.compile"] = pytorch(name, steps, f"--dtype={dtype}", *data)
    if not (options.packed or options.without_maxtext):
        contenders |= maxtext_peers(name, keys)
    contenders["matmul"] = with_maxloom(sys.executable, HERE / "bare_matmul.py", steps, dtype)
    # A GPU works through its queue while the process is suspended, and has memory for one process only.
    rounds = measure(options, contenders, steps_per_turn=0 if on_gpu else 1)
    bare = [float(runs.pop("matmul").output.split()[-1]) for runs in rounds]
    show(rounds, "tokens/s", lambda run: shape.tokens / run.step_seconds, ",.0f")
    reached = [shape.tokens * shape.flops_per_token / runs["maxloom"].step_seconds for runs in rounds]
    shares = spread([own / rate for own, rate in zip(reached, bare, strict=True)], ".0%")
    print(f"  maxloom reaches {shares} of a bare matmul's {spread([rate / 1e9 for rate in bare], ',.0f')} GFLOP/s")


def overhead(options: argparse.Namespace) -> None:
    """The mean over 50 steps that hold one checkpoint, since a median would hide it."""
    keys = SHAPES["moe-dense"].keys() | {"steps": 62}
    text = {"dataset_type": "auto", "grain_train_files": "{stdlib}/*.py", "tokenizer_path": "assets/tokenizer.demo"}
    contenders = {
        "data, logs, checkpoints": maxloom(keys | text | {"enable_checkpointing": True, "checkpoint_period": 50}),
        "bare": maxloom(keys | {"enable_tensorboard": False}),
    }
    rounds = measure(options, contenders, steps_per_turn=1)
    show(rounds, "ms/step", lambda run: 1000 * (run.step_ends[-2] - run.step_ends[-52]) / 50)


def startup(options: argparse.Namespace) -> None:
    keys = SHAPES["tiny"].keys() | {"steps": 2}
    contenders = ours(options, keys) | {"MaxText": maxtext(keys)}
    show(measure(options, contenders), "s to step 0", lambda run: run.step_ends[0])


def recipe(options: argparse.Namespace, quantized: bool = False) -> None:
    if not options.text:
        sys.exit("This needs --text, the Tiny Shakespeare file.")
    with tempfile.TemporaryDirectory() as folder:
        text, train, held = options.text.read_bytes(), Path(folder, "train.txt"), Path(folder, "eval.txt")
        train.write_bytes(text[: len(text) * 9 // 10])
        held.write_bytes(text[len(text) * 9 // 10 :])
        data = {"dataset_type": "auto", "grain_train_files": train, "grain_eval_files": held, "tokenizer_type": "bytes"}
        keys = SHAPES["shakespeare"].keys() | RECIPE | data | {"eval_interval": RECIPE["steps"]}
        if quantized:
            peers = {kind: maxloom(keys | {"quantization": kind}) for kind in ("int8", "fp8")}
        else:
            peers = {"torch.compile": pytorch("shakespeare", RECIPE["steps"], train, held)}
        show(measure(options, ours(options, keys) | peers, steps_per_turn=50), "seconds", lambda run: run.seconds)


def generate(options: argparse.Namespace) -> None:
    """Each side loads its model once, and they take turns call by call."""
    script = HERE / "generation.py"
    for dtype in ("float32", "bfloat16"):
        words = (script, "maxloom", dtype, options.rounds)
        sides = {name: with_maxloom(python, *words) for name, python in pythons(options).items()}
        sides["transformers"] = program(torch_python(), script, "transformers", dtype, options.rounds)
        if dtype == "bfloat16":
            sides["maxloom, length 8192"] = with_maxloom(sys.executable, *words, 8192)
        runs = side_by_side(sides, steps_per_turn=1)
        for batch in generation.BATCHES:
            print(f"  {dtype}, batch {batch}")
            rounds = [
                {
                    name: dataclasses.replace(run, seconds=generation.seconds(run.output, batch)[index])
                    for name, run in runs.items()
                }
                for index in range(options.rounds)
            ]
            show(rounds, "tokens/s", lambda run, tokens=batch * generation.NEW_TOKENS: tokens / run.seconds)


def evaluate(options: argparse.Namespace) -> None:
    """Whole commands, with loading and compilation, on the tasks that `evaluation.py` writes."""
    with tempfile.TemporaryDirectory() as folder:
        evaluation.write_tasks(Path(folder))
        sides = {
            "maxloom": with_maxloom(sys.executable, *evaluation.maxloom_words(folder)),
            "the harness's hf": program(torch_python(), *evaluation.harness_words(folder)),
        }
        rounds = measure(options, sides)
    show(rounds, "seconds", lambda run: run.seconds)
    for name, run in rounds[0].items():
        print(f"  {name}: {evaluation.scores(run.output)}")


def tune(options: argparse.Namespace) -> None:
    for method in ("sft", "lora"):
        words = (HERE / "fine_tuning.py", method, "{folder}", options.dtype)
        sides = {"maxloom": with_maxloom(sys.executable, words[0], "maxloom", *words[1:])}
        for batches in ("padded", "sorted"):
            sides[f"transformers, {batches}"] = program(torch_python(), words[0], batches, *words[1:])
        rounds = measure(options, sides)
        show(rounds, f"real tokens/s, {method}", lambda run: float(re.findall(r"^rate (.*)", run.output, re.M)[0]))


def to_loss(options: argparse.Namespace) -> None:
    """The first width has `--rounds` seeds, and the first seed of each finds the peer's rate and times `--python`."""
    for corpus in options.corpora:
        with tempfile.TemporaryDirectory() as folder:
            texts.prepare(corpus, Path(folder))
            for width in options.widths:
                rate = None
                for seed in range(options.rounds if width == options.widths[0] else 1):
                    title = f"{corpus}, width {width}, seed {seed}"
                    print(f"  {title}", flush=True)
                    task = time_to_loss.Task(Path(folder), width, seed, options.dtype)
                    result = time_to_loss.race(task, rate, options.python if seed == 0 else ())
                    rate = result.rate
                    time_to_loss.report(result)
                    if options.plots:
                        time_to_loss.plot(result, title, options.plots / f"{corpus}-{width}-{seed}.svg")


def rates(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        texts.prepare(options.corpora[0], Path(folder))
        for name in options.sizes:
            width, changes = OTHER_SIZES[name]
            task = time_to_loss.Task(Path(folder), width, 0, options.dtype)
            half, rule, double = time_to_loss.losses_around_the_rule(task, **changes)
            print(f"  {name}: {rule} by the rules, {half} at half, {double} at double", flush=True)


def scaling(options: argparse.Namespace) -> None:
    base = SHAPES["deep"].keys() | {"per_device_batch_size": 1, "scan_layers": True, "remat_policy": "full"}

    def sweep(key: str, *values: int) -> Rounds:
        return measure(options, {f"{key}={value}": maxloom(base | {key: value}, "train_compile") for value in values})

    def scratch(run: Run) -> float:
        return float(re.findall(r"([\d,.]+) MiB  temporaries", run.output)[0].replace(",", ""))

    show(sweep("max_target_length", 1024, 4096, 8192, 16384), "MiB of temporaries", scratch)
    show(sweep("base_num_decoder_layers", 4, 16, 64), "s to compile", lambda run: run.seconds)


def tpu(options: argparse.Namespace) -> None:
    """Both programs are read from the compiler's own dump, by the same code."""
    for model, rows, length in (("llama2-7b", 4, 2048), ("llama3.1-8b", 1, 8192)):
        keys = {"model_name": model, "per_device_batch_size": rows, "max_target_length": length}
        keys |= {"compile_topology": "v5e-256", "compile_topology_num_slices": 1}
        tuned = {"attention": "flash", "remat_policy": "full", "num_vocab_tiling": 8}
        ours_too = {"dataset_type": "auto", "remat_policy": "full"}
        with tempfile.TemporaryDirectory() as folder:
            dump = f"--xla_dump_hlo_module_re=jit_train_step --xla_dump_to={folder}"
            contenders = {
                "maxloom": maxloom(keys | ours_too, "train_compile", XLA_FLAGS=f"{dump}/maxloom"),
                "MaxText": maxtext(keys | tuned, "train_compile", XLA_FLAGS=f"{dump}/MaxText"),
            }
            rounds = measure(options, contenders)
            show(rounds, f"s to compile {model}", lambda run: run.seconds)
            for name, run in rounds[0].items():
                text = next(Path(folder, name).glob("*train_step*after_optimizations.txt")).read_text()
                moved = {kind: size / 2**30 for kind, size in collective_bytes(Program(text)).items()}
                kinds = ", ".join(f"{kind} {size:.1f}" for kind, size in moved.items())
                peak = re.findall(r"Peak memory: ([\d.]+)", run.output)[0]
                print(f"  {name}: peak {peak} GiB, {sum(moved.values()):.1f} GiB sent ({kinds})", flush=True)


SUITES: dict[str, Callable[[argparse.Namespace], None]] = {
    **{name: functools.partial(speed, name=name) for name in ("wide", "deep", "odd", "moe", "gpu-small", "gpu-1b")},
    **{suite.__name__: suite for suite in (overhead, startup, recipe, generate, evaluate, tune, rates, scaling, tpu)},
    "time-to-loss": to_loss,
    "quantized": functools.partial(recipe, quantized=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="how often each comparison is repeated")
    parser.add_argument("--python", action="append", default=[], help="another Python to run maxloom under as well")
    parser.add_argument("--text", type=Path, help="the corpus of recipe and quantized")
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float32"),
        default="float32" if emulates_bfloat16() else "bfloat16",  # PyTorch would emulate it 30 times as slowly.
        help="of the CPU shapes, tune, rates and time-to-loss; on this processor, %(default)s unless given",
    )
    parser.add_argument("--packed", action="store_true", help="the shapes train on packed text, without MaxText")
    parser.add_argument("--without-maxtext", action="store_true", help="the shapes' only peer is PyTorch")
    parser.add_argument("--sizes", nargs="+", choices=OTHER_SIZES, default=list(OTHER_SIZES), help="of rates")
    parser.add_argument("--corpora", nargs="+", choices=texts.CORPORA, default=list(texts.CORPORA))
    parser.add_argument("--widths", nargs="+", type=int, choices=(64, 128, 256), default=[64, 128])
    parser.add_argument("--plots", type=Path, help="a folder in which time-to-loss draws each race")
    parsed = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parsed.folder = Path(scratch)
        for suite in parsed.suites:
            print(suite, flush=True)
            SUITES[suite](parsed)
