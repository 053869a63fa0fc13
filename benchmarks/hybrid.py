"""Measures the recurrent and convolving mixers: their speed beside those of `transformers`, and their growth.

    python benchmarks/hybrid.py peers --mixers mamba2 kda
    python benchmarks/hybrid.py growth train

`peers` times the forward and backward pass of one mixer, and of that of `transformers` under `torch.compile`, in turns.
PyTorch takes minutes to compile KDA, and keeps the result. `growth` times ours on one packed sequence of each length.
`train` runs maxloom, eager PyTorch and `torch.compile` side by side, on a whole Qwen3-Next.

All take float32 unless told otherwise, since on a CPU without bfloat16 instructions PyTorch is many times slower in it.
"""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import contenders
from timing import side_by_side
from workloads import HYBRID_FIELDS, SHAPES

from MaxText.parallel import heap

LENGTHS = (2048, 4096, 8192, 16384, 32768)
WIDTH = 384
BATCH = (2, 512)  # Of `peers`. PyTorch unrolls its loop over the chunks, so it compiles longer sequences for longer.
STEPS = 12

Pass = Callable[[], object]


class Peer(NamedTuple):
    """A mixer of `transformers`, and the config from which both sides take its shape."""

    model_type: str
    module: str  # Its class, after the package of its model.
    fields: dict[str, Any]


# As in the published models, the heads have their usual size and are together twice as wide as the model.
PEERS = {
    "gated_delta_net": Peer(
        "qwen3_5_text", "qwen3_5.Qwen3_5GatedDeltaNet", {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
    ),
    "kda": Peer("kimi_linear", "kimi_linear.KimiLinearDeltaAttention", {"linear_num_heads": 6}),
    "mamba2": Peer(
        "nemotron_h",
        "nemotron_h.NemotronHMamba2Mixer",
        {"mamba_num_heads": 12, "n_groups": 2, "layers_block_type": ["linear_attention"]},
    ),
    "gated_conv": Peer("lfm2", "lfm2.Lfm2ShortConv", {"layer_types": ["conv"]}),
}
SMALL_MODEL = {"hidden_size": WIDTH, "num_hidden_layers": 1, "vocab_size": 8, "intermediate_size": 8}
SMALL_MODEL |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))


def peers(options: argparse.Namespace) -> None:
    print("| Mixer | Tokens/s | transformers, compiled | Ratio | Ratio in CPU time |\n|---|---|---|---|---|")
    for name in options.mixers:
        passes = {"ours": our_pass(name, BATCH, options.dtype)[0], "theirs": their_pass(name, options.dtype)}
        wall, cpu = in_turns(passes, 5 * options.rounds)
        rates = [BATCH[0] * BATCH[1] / statistics.median(wall[side]) for side in passes]
        ratios = [median_ratio(clock["theirs"], clock["ours"]) for clock in (wall, cpu)]
        print(f"| {name} | {rates[0]:,.0f} | {rates[1]:,.0f} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)


def growth(options: argparse.Namespace) -> None:
    print("| Mixer | Tokens | Seconds | Scratch MiB | CPU time a token, relative | Memory a token, relative |")
    print("|---|---|---|---|---|---|")
    shortest = options.lengths[0]
    for name in options.mixers:
        # The longest goes first, so that the others reuse its pages.
        made = {length: our_pass(name, (1, length), options.dtype) for length in reversed(options.lengths)}
        wall, cpu = in_turns({length: run for length, (run, _) in made.items()}, options.rounds)
        for length in options.lengths:
            longer = length / shortest
            scratch = made[length][1]
            print(
                f"| {name} | {length:,} | {statistics.median(wall[length]):.2f} | {scratch / 2**20:,.0f} "
                f"| {median_ratio(cpu[length], cpu[shortest]) / longer:.2f} "
                f"| {scratch / made[shortest][1] / longer:.2f} |",
                flush=True,
            )


def in_turns(passes: Mapping[Any, Pass], rounds: int) -> tuple[dict[Any, list[float]], dict[Any, list[float]]]:
    """Returns the wall seconds and the CPU seconds of each pass, in each round after a first."""
    wall: dict[Any, list[float]] = {name: [] for name in passes}
    cpu: dict[Any, list[float]] = {name: [] for name in passes}
    for run in passes.values():
        run()
    for _ in range(rounds):
        for name, run in passes.items():
            time.sleep(0.05)  # The other side's threads spin for a while after their work.
            wall_start = time.perf_counter()
            cpu_start = time.process_time()
            run()
            wall[name].append(time.perf_counter() - wall_start)
            cpu[name].append(time.process_time() - cpu_start)
    return wall, cpu


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def our_pass(name: str, batch: tuple[int, int], dtype: str) -> tuple[Pass, int]:
    """Returns a function that computes one mixer's gradients on packed documents, and the bytes of its scratch."""
    import jax
    import jax.numpy as jnp

    from MaxText import pyconfig
    from MaxText.interop import hf_config
    from MaxText.kernels.devices import compiler_options, options_for_recurrence
    from MaxText.model.build import build_model
    from MaxText.model.execution import Context
    from MaxText.model.weights import Blueprint

    peer = PEERS[name]
    keys = hf_config.read(hf_config.text_model({"model_type": peer.model_type} | SMALL_MODEL | peer.fields)).keys
    device = jax.devices()[0]
    model = build_model(pyconfig.load(pyconfig.Request(overrides=keys | {"dtype": dtype})), [device])
    spec = model.spec.mixers[0]
    mixer = Blueprint(spec.module(model.spec, model.execution))
    stacked = model.init(0)["decoder"]["layers"][spec.stored_name]
    weights = jax.tree.map(lambda weight: weight.squeeze(model.execution.layer_axis), stacked)
    x = jax.random.normal(jax.random.key(0), (*batch, WIDTH), model.execution.dtype)
    documents, positions = jnp.divmod(jnp.broadcast_to(jnp.arange(batch[1]), batch), 1500)

    def loss(weights: Any, x: jax.Array, context: Context) -> jax.Array:
        y, _ = mixer.bind(weights)(x, context, None)
        return jnp.square(y.astype(jnp.float32)).mean()

    arguments = weights, x, Context(positions, documents + 1)
    options = compiler_options(device) | options_for_recurrence([device])  # As in a training step.
    program = jax.jit(jax.grad(loss, (0, 1))).lower(*arguments).compile(options)
    return lambda: jax.block_until_ready(program(*arguments)), program.memory_analysis().temp_size_in_bytes


def their_pass(name: str, dtype: str) -> Pass:
    import torch
    import transformers

    peer = PEERS[name]
    config = transformers.AutoConfig.for_model(peer.model_type, **SMALL_MODEL | peer.fields)
    package, _, module = peer.module.partition(".")
    mixer = getattr(importlib.import_module(f"transformers.models.{package}.modeling_{package}"), module)(config, 0)
    for parameter_name, parameter in mixer.named_parameters():
        if parameter_name.endswith(("A_log", "dt_bias")):  # A mixer without its model may leave them unset.
            torch.nn.init.constant_(parameter, 1 if parameter_name.endswith("A_log") else -4)
    x = torch.randn(*BATCH, WIDTH, requires_grad=True)

    @torch.compile(dynamic=False)
    def loss(x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bfloat16"):
            return mixer(x).float().square().mean()

    return lambda: torch.autograd.grad(loss(x), [x, *mixer.parameters()])


def train(options: argparse.Namespace) -> None:
    dtype = options.dtype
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
    for _ in range(options.rounds):
        runs = side_by_side(commands, steps_per_turn=1)
        for name, run in runs.items():
            ratio = run.step_seconds / runs["maxloom"].step_seconds
            print(f"{name}: {shape.tokens / run.step_seconds:,.0f} tokens/s, {ratio:.2f} times our step", flush=True)


def main() -> None:
    suites = {"peers": peers, "growth": growth, "train": train}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", choices=suites, nargs="+")
    parser.add_argument("--mixers", choices=PEERS, nargs="+", default=list(PEERS))
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    options = parser.parse_args()
    heap.keep_freed_memory()  # For both sides.
    for name in options.suites:
        suites[name](options)


if __name__ == "__main__":
    main()
