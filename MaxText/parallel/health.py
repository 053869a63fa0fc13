"""A short check of every host before it trains: a matmul against its known result, its speed, and one collective."""

import os
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText import console
from MaxText.errors import RunFailure
from MaxText.parallel import hosts

FAILED_NODES_FILE = "MAXLOOM_FAILED_NODES_FILE"  # The variable by which a batch script asks for their names.
_SIZE_ON_CPU = 256
_SIZE = 4096
_TIMINGS = 8
_SLOW_SHARE = 0.5  # Of the median host's speed.
_SUMMED_VALUES = 2**16  # By each device.


class Checked(NamedTuple):
    """What one host has found."""

    name: str
    faults: list[str]
    tflops: float  # Of its slowest device, in TFLOP/s.


def check_hosts(devices: Sequence[Any]) -> None:
    """Ends the job on all hosts if one computes wrongly, and warns of one that is slow."""
    if devices[0].platform == "cpu" and jax.process_count() == 1:
        return
    with hosts.together():
        own = _check_matmul([device for device in devices if device.process_index == jax.process_index()])
    judge([Checked(*fields) for fields in hosts.gather(own)])

    # One wrong part spoils the sum on all hosts, so only hosts that differ from the others can be blamed.
    are_right = hosts.gather(_sums_rightly(devices))
    if not any(are_right):
        raise hosts.known_to_all(
            RunFailure("A sum over all devices is wrong on every host. Check the network, and run `maxloom selftest`.")
        )
    if not all(are_right):
        faults = [] if are_right[jax.process_index()] else ["a sum over all devices reached it wrongly"]
        judge([Checked(*fields) for fields in hosts.gather(own._replace(faults=faults))])


def judge(results: Sequence[Checked]) -> None:
    """Names the hosts that have faults, and those that are far slower than the others."""
    failed = {index: result for index, result in enumerate(results) if result.faults}
    if failed:
        _tell_batch_script([result.name for result in failed.values()])
        lines = [
            f"Host {index} ({own.name}) failed its check: {'; '.join(own.faults)}." for index, own in failed.items()
        ]
        raise hosts.known_to_all(RunFailure("\n".join([*lines, "Start the job again on other hosts."])))

    usual = statistics.median_high(result.tflops for result in results)
    for index, result in enumerate(results):
        if result.tflops < _SLOW_SHARE * usual and hosts.is_first():
            console.warn(
                f"host {index} ({result.name}) multiplies matrices at {result.tflops:.3g} TFLOP/s, and the median host "
                f"at {usual:.3g}. Every step waits for the slowest, so replace it."
            )


def _check_matmul(devices: Sequence[Any]) -> Checked:
    """Small integers multiply exactly in bfloat16 with float32 sums, so every bit of the result is known."""
    size = _SIZE_ON_CPU if devices[0].platform == "cpu" else _SIZE
    generator = np.random.default_rng(0)
    left, right = generator.integers(-8, 9, (2, size, size), np.int8)
    # The product with a vector checks the whole result, at a share of the cost (Freivalds, 1977).
    probe = generator.integers(1, 2**10, size).astype(np.float64)
    expected = left @ (right @ probe)

    faults = []
    slowest = 0.0
    for device in devices:
        operands = jax.device_put((left.astype(jnp.bfloat16), right.astype(jnp.bfloat16)), device)
        if not np.array_equal(np.asarray(_multiply(*operands)) @ probe, expected):
            faults.append(f"a matmul on {device} gave a wrong result")
        timings = []
        for _ in range(_TIMINGS):
            started = time.perf_counter()
            _multiply(*operands).block_until_ready()
            timings.append(time.perf_counter() - started)
        slowest = max(slowest, min(timings))
    return Checked(hosts.name(), faults, 2 * size**3 / slowest / 1e12)


@jax.jit
def _multiply(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, preferred_element_type=jnp.float32)


def _sums_rightly(devices: Sequence[Any]) -> bool:
    """Adds a row from each device, and returns whether this host's devices all got the right sum."""
    mesh = Mesh(np.array(devices), ("devices",))
    pattern = np.arange(_SUMMED_VALUES, dtype=np.uint32)

    def row_of(index: Any) -> np.ndarray:
        return (pattern * np.uint32(1 + (index[0].start or 0)))[None]

    count = len(devices)
    rows = jax.make_array_from_callback((count, len(pattern)), NamedSharding(mesh, PartitionSpec("devices")), row_of)
    total = jax.jit(lambda rows: rows.sum(0), out_shardings=NamedSharding(mesh, PartitionSpec()))(rows)
    expected = pattern * np.uint32(count * (count + 1) // 2)
    return all(np.array_equal(shard.data, expected) for shard in total.addressable_shards)


def _tell_batch_script(names: Sequence[str]) -> None:
    """The script's file is there only on the node that runs the script."""
    path = os.environ.get(FAILED_NODES_FILE, "")
    if os.path.isfile(path):
        with open(path, "w") as file:
            file.write(",".join(dict.fromkeys(names)))
