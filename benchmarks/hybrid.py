"""Measures Gated DeltaNet: how one layer grows with the length, and a small hybrid against that of `transformers`.

    python benchmarks/hybrid.py layer train

`train` runs maxloom, eager PyTorch and `torch.compile` side by side, on the same Qwen3-Next. It takes float32 unless
told otherwise, since on a CPU without bfloat16 instructions PyTorch is many times slower in bfloat16.
"""

import argparse
import statistics
import time
from typing import Any

import contenders
from timing import side_by_side
from workloads import HYBRID_FIELDS, SHAPES

LENGTHS = (2048, 4096, 8192, 16384, 32768)
LAYER = {"base_emb_dim": 512, "gdn_num_key_heads": 2, "gdn_num_value_heads": 4}  # The heads are Qwen3-Next's size.
STEPS = 12


def layer(rounds: int, dtype: str) -> None:
    """Times the mixer's forward and backward pass on one packed sequence. The lengths take turns."""
    from MaxText.parallel import heap

    heap.keep_freed_memory()
    programs = {length: _layer_program(length, dtype) for length in LENGTHS}
    scratch = {length: program.memory_analysis().temp_size_in_bytes for length, (program, _) in programs.items()}
    seconds: dict[int, list[float]] = {length: [] for length in LENGTHS}
    for _ in range(1 + rounds):
        for length, (program, arguments) in reversed(programs.items()):  # The shorter reuse the longest's pages.
            start = time.perf_counter()
            program(*arguments)[1].block_until_ready()
            seconds[length].append(time.perf_counter() - start)

    print(
        "| Tokens | Seconds | Scratch MiB | Time a token, relative | Memory a token, relative |\n|---|---|---|---|---|"
    )
    shortest = LENGTHS[0]
    for length in LENGTHS:
        growth = length / shortest
        ratios = [own / first / growth for own, first in zip(seconds[length][1:], seconds[shortest][1:], strict=True)]
        print(
            f"| {length:,} | {statistics.median(seconds[length][1:]):.2f} | {scratch[length] / 2**20:,.0f} "
            f"| {statistics.median(ratios):.2f} | {scratch[length] / scratch[shortest] / growth:.2f} |"
        )


def _layer_program(length: int, dtype: str) -> tuple[Any, tuple[Any, ...]]:
    """Returns the compiled gradient of one mixer, and its arguments."""
    import jax
    import jax.numpy as jnp

    from MaxText import pyconfig
    from MaxText.kernels.devices import compiler_options
    from MaxText.model.build import build_model
    from MaxText.model.execution import Context
    from MaxText.model.mixers.delta_net import GatedDeltaNet
    from MaxText.model.weights import Blueprint

    keys = LAYER | {
        "token_mixers": ["gated_delta_net"],
        "base_num_decoder_layers": 1,
        "vocab_size": 8,
        "base_mlp_dim": 8,
    }
    device = jax.devices()[0]
    model = build_model(pyconfig.load(pyconfig.Request(overrides=keys | {"dtype": dtype})), [device])
    mixer = Blueprint(GatedDeltaNet(model.spec.blocks[0].mixer, model.spec, model.execution))
    stacked = model.init(0)["decoder"]["layers"]["linear_attention"]
    weights = jax.tree.map(lambda weight: weight.squeeze(model.execution.layer_axis), stacked)
    x = jax.random.normal(jax.random.key(0), (1, length, model.spec.embed), model.execution.dtype)
    documents, positions = jnp.divmod(jnp.arange(length)[None], 1500)

    def loss(weights: Any, x: jax.Array, context: Context) -> jax.Array:
        y, _ = mixer.bind(weights)(x, context, None)
        return jnp.square(y.astype(jnp.float32)).mean()

    arguments = weights, x, Context(positions, documents + 1)
    return jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile(compiler_options(device)), arguments


def train(rounds: int, dtype: str) -> None:
    shape = SHAPES["hybrid"]
    keys = shape.keys() | {
        "decoder_block": "qwen3_next",
        "partial_rotary_factor": 0.25,
        "gdn_num_key_heads": HYBRID_FIELDS["linear_num_key_heads"],
        "gdn_num_value_heads": HYBRID_FIELDS["linear_num_value_heads"],
        "gdn_key_head_dim": HYBRID_FIELDS["linear_key_head_dim"],
        "gdn_value_head_dim": HYBRID_FIELDS["linear_value_head_dim"],
        "dtype": dtype,
        "steps": STEPS,
    }
    commands = {
        "maxloom": contenders.maxloom(keys),
        "transformers": contenders.pytorch("hybrid", STEPS, f"--dtype={dtype}", "--eager"),
        "transformers, compiled": contenders.pytorch("hybrid", STEPS, f"--dtype={dtype}"),
    }
    for _ in range(rounds):
        runs = side_by_side(commands, steps_per_turn=1)
        for name, run in runs.items():
            ratio = run.step_seconds / runs["maxloom"].step_seconds
            print(f"{name}: {shape.tokens / run.step_seconds:,.0f} tokens/s, {ratio:.2f} times our step", flush=True)


def main() -> None:
    suites = {"layer": layer, "train": train}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", choices=suites, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args()
    for name in options.suites:
        suites[name](options.rounds, options.dtype)


if __name__ == "__main__":
    main()
