"""Measures maxloom beside its peers, on a quiet machine. The peers are installed on first use.

  ./setup.sh python benchmarks/run.py wide deep odd moe overhead startup generate scaling tpu
  ./setup.sh python benchmarks/run.py recipe quantized --text tinyshakespeare.txt
  ./setup.sh python benchmarks/run.py gpu-small gpu-1b

$TORCH_PYTHON names a Python that already has torch and transformers.
"""

import argparse
import functools
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from contenders import HERE, Run, execute, maxloom, maxtext, pytorch, torch_python
from workloads import RECIPE, SHAPES

Contenders = dict[str, Callable[[], Run]]

_MATMUL = """
import timeit, jax, jax.numpy as jnp
m, k, n = (2048, 512, 1536) if jax.default_backend() == "cpu" else (8192, 8192, 8192)
a, b = (jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) for shape in ((m, k), (k, n)))
product = jax.jit(lambda a, b: jnp.dot(a, b, preferred_element_type=jnp.float32))
print(2 * m * k * n / sorted(timeit.repeat(lambda: product(a, b).block_until_ready(), number=1, repeat=301))[150])
"""


def compare(options: argparse.Namespace, contenders: Contenders, unit: str, figure: Callable[[Run], float]) -> float:
    return show(take_turns(options, contenders), unit, figure)


def take_turns(options: argparse.Namespace, contenders: Contenders) -> dict[str, list[Run]]:
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, run in contenders.items():
            runs[name].append(run())
    return runs


def show(runs: dict[str, list[Run]], unit: str, figure: Callable[[Run], float]) -> float:
    """Prints a table, and returns the first contender's median."""
    medians = {name: statistics.median(map(figure, own)) for name, own in runs.items()}
    first = next(iter(medians.values()))
    print(f"  {'':28}{unit:>14}  {'range':^23}{'first / this':>13}{'host GiB':>10}")
    for name, own in runs.items():
        spread = f"{min(map(figure, own)):,.6g} to {max(map(figure, own)):,.6g}"
        loss = f"  eval loss {own[0].eval_loss}" if "eval after" in own[0].output else ""
        figures = f"{medians[name]:14,.6g}  {spread:^23}{first / medians[name]:13.2f}"
        print(f"  {name:28}{figures}{max(run.peak_gib for run in own):10.2f}{loss}", flush=True)
    return first


def ours(options: argparse.Namespace, keys: dict[str, Any]) -> Contenders:
    others = {f"maxloom, other Python {n}": python for n, python in enumerate(options.python, 1)}
    pythons = {"maxloom": sys.executable} | others
    return {name: functools.partial(maxloom, keys, python=python) for name, python in pythons.items()}


def speed(options: argparse.Namespace, name: str) -> None:
    shape, steps = SHAPES[name], 30 if name.startswith("gpu") else 10
    contenders, few = ours(options, shape.keys() | {"steps": steps}), shape.keys() | {"steps": 5}
    tuned = {"attention": "dot_product", "remat_policy": "none", "scan_layers": False}
    tuned["num_vocab_tiling"] = 8 if shape.vocabulary > 10000 else 4
    if shape.experts > 1:
        contenders["maxloom, dense"] = lambda: maxloom(SHAPES["moe-dense"].keys() | {"steps": steps})
        contenders["MaxText, best"] = lambda: maxtext(few | tuned | {"megablox": False})
    else:
        contenders["torch.compile"] = lambda: pytorch(name, steps)
    if name.startswith("gpu"):
        unrolled = shape.keys() | {"steps": steps, "scan_layers": False, "remat_policy": "none"}
        contenders = {"maxloom, unrolled, no remat": lambda: maxloom(unrolled)} | contenders
    if name in ("wide", "deep"):
        contenders |= {"MaxText, defaults": lambda: maxtext(few), "MaxText, best": lambda: maxtext(few | tuned)}
    rate = compare(options, contenders, "tokens/s", lambda run: shape.tokens / run.step_seconds) * shape.flops_per_token
    matmul = float(execute([sys.executable, "-c", _MATMUL]).output.split()[-1])
    print(f"  maxloom reaches {rate / 1e9:,.0f} of a bare matmul's {matmul / 1e9:,.0f} GFLOP/s: {rate / matmul:.0%}")


def overhead(options: argparse.Namespace) -> None:
    """The mean over 50 steps that hold one checkpoint, since a median would hide it."""
    keys = SHAPES["moe-dense"].keys() | {"steps": 62}
    text = {"dataset_type": "auto", "grain_train_files": "{stdlib}/*.py", "tokenizer_path": "assets/tokenizer.demo"}
    full, bare = (
        keys | text | {"enable_checkpointing": True, "checkpoint_period": 50},
        keys | {"enable_tensorboard": False},
    )
    contenders = {"data, logs, checkpoints": lambda: maxloom(full), "bare": lambda: maxloom(bare)}
    compare(options, contenders, "s/step", lambda run: (run.step_ends[-2] - run.step_ends[-52]) / 50)


def startup(options: argparse.Namespace) -> None:
    keys = SHAPES["tiny"].keys() | {"steps": 2}
    contenders = ours(options, keys) | {"MaxText": lambda: maxtext(keys)}
    compare(options, contenders, "s to step 0", lambda run: run.step_ends[0])


def recipe(options: argparse.Namespace, quantized: bool = False) -> None:
    if not options.text:
        sys.exit("This needs --text, the Tiny Shakespeare file.")
    with tempfile.TemporaryDirectory() as folder:
        text, train, held = options.text.read_bytes(), Path(folder, "train.txt"), Path(folder, "eval.txt")
        train.write_bytes(text[: len(text) * 9 // 10])
        held.write_bytes(text[len(text) * 9 // 10 :])
        data = {"dataset_type": "auto", "grain_train_files": train, "grain_eval_files": held, "tokenizer_type": "bytes"}
        keys = SHAPES["shakespeare"].keys() | RECIPE | data | {"eval_interval": RECIPE["steps"]}
        peers: Contenders = {"torch.compile": lambda: pytorch("shakespeare", RECIPE["steps"], train, held)}
        if quantized:
            peers = {kind: functools.partial(maxloom, keys | {"quantization": kind}) for kind in ("int8", "fp8")}
        compare(options, ours(options, keys) | peers, "seconds", lambda run: run.seconds)


def generate(options: argparse.Namespace) -> None:
    script, root = HERE / "generation.py", str(HERE.parent)
    for dtype in ("float32", "bfloat16"):
        sides = {
            "maxloom": functools.partial(execute, [sys.executable, script, "maxloom", dtype], PYTHONPATH=root),
            "transformers": functools.partial(execute, [torch_python(), script, "transformers", dtype]),
        }
        if dtype == "bfloat16":
            longer = [sys.executable, script, "maxloom", dtype, 8192]
            sides["maxloom, length 8192"] = functools.partial(execute, longer, PYTHONPATH=root)
        runs = take_turns(options, sides)
        for column, batch in enumerate((1, 8)):
            print(f"  {dtype}, batch {batch}")
            show(runs, "tokens/s", lambda run, at=column: float(run.output.rpartition("rates")[2].split()[at]))


def scaling(options: argparse.Namespace) -> None:
    base = SHAPES["deep"].keys() | {"per_device_batch_size": 1, "scan_layers": True, "remat_policy": "full"}
    for key, values in (("max_target_length", (1024, 4096, 8192, 16384)), ("base_num_decoder_layers", (4, 16, 64))):
        for value in values:
            run = maxloom(base | {key: value}, "train_compile")
            scratch = re.findall(r"([\d,.]+ MiB)  temporaries", run.output)[0]
            print(f"  {key}={value}: {scratch} of temporaries, compiled in {run.seconds:.1f} s", flush=True)


def tpu(options: argparse.Namespace) -> None:
    """Both programs are read from the compiler's own dump, by the same code."""
    sys.path.insert(0, str(HERE.parent))
    from MaxText.cluster.program import collective_bytes

    for model, rows, length in (("llama2-7b", 4, 2048), ("llama3.1-8b", 1, 8192)):
        keys = {"model_name": model, "per_device_batch_size": rows, "max_target_length": length}
        keys |= {"compile_topology": "v5e-256", "compile_topology_num_slices": 1}
        tuned = {"attention": "flash", "remat_policy": "full", "num_vocab_tiling": 8}
        for name, trainer, own in (("maxloom", maxloom, {"dataset_type": "auto"}), ("MaxText", maxtext, tuned)):
            with tempfile.TemporaryDirectory() as folder:
                flags = f"--xla_dump_to={folder} --xla_dump_hlo_module_re=jit_train_step"
                run = trainer(keys | own, "train_compile", XLA_FLAGS=flags)
                moved = collective_bytes(next(Path(folder).glob("*train_step*after_optimizations.txt")).read_text())
            peak, total = re.findall(r"Peak memory: ([\d.]+)", run.output)[0], sum(moved.values()) / 2**30
            kinds = ", ".join(f"{kind} {size / 2**30:.1f}" for kind, size in moved.items())
            print(f"  {model} {name}: {peak} GiB, {run.seconds:.0f} s, {total:.2f} GiB moved ({kinds})", flush=True)


SUITES: dict[str, Callable[[argparse.Namespace], None]] = {
    **{name: functools.partial(speed, name=name) for name in ("wide", "deep", "odd", "moe", "gpu-small", "gpu-1b")},
    **{suite.__name__: suite for suite in (overhead, startup, recipe, generate, scaling, tpu)},
    "quantized": functools.partial(recipe, quantized=True),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender takes")
    parser.add_argument("--python", action="append", default=[], help="another Python to run maxloom under as well")
    parser.add_argument("--text", type=Path, help="the corpus of recipe and quantized")
    parsed = parser.parse_args()
    for suite in parsed.suites:
        print(suite, flush=True)
        SUITES[suite](parsed)
