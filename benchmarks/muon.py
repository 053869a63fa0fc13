"""Measures what Muon adds to a step: its FLOPs on one device of a pod, and the rate of its orthogonalisation.

    python benchmarks/muon.py flops
    python benchmarks/muon.py rate

`flops` only traces, with CPU devices in place of the pod's. `rate` takes turns with a bare product, in bfloat16.
Each needs its own process, since that many devices would slow `rate` down.
"""

import argparse
import math
import statistics
import timeit
from typing import Any

import jax
import jax.numpy as jnp
from bare_matmul import bare_product
from jax.extend import core
from workloads import SHAPES

from MaxText import pyconfig
from MaxText.kernels.devices import compiler_options
from MaxText.parallel import heap
from MaxText.training.job import Job, build_job

POD_DEVICES = 256
POD_JOB = {"model_name": "llama2-7b", "per_device_batch_size": 4, "max_target_length": 2048}
_BARE_SHAPES = ((2048, 512), (512, 1536))  # Those of bare_matmul.py.
_TURNS = 5


def product_flops(jaxpr: core.Jaxpr) -> int:
    """Counts the matrix products. Inside a `shard_map`, these are one device's; outside it, all are counted whole."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            inner = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * inner * equation.outvars[0].aval.size
        trips = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += trips * sum(map(product_flops, core.jaxprs_in_params(equation.params)))
    return total


def update_flops(job: Job) -> int:
    """Returns the FLOPs of the optimizer's products on one device."""
    weights = {"params": job.model.abstract_params()}
    optimizer = job.train_step.optimizer
    state = jax.eval_shape(optimizer.init, weights)
    return product_flops(jax.make_jaxpr(optimizer.update)(weights, state, weights).jaxpr)


def flops() -> None:
    job = _job(POD_JOB | {"opt_type": "muon"}, POD_DEVICES)
    extra = update_flops(job) / 1e12
    step = job.step_cost().tflops
    print(f"On each of {POD_DEVICES} devices, Muon adds {extra:.2f} TFLOP to the step's {step:.0f}: {extra / step:.2%}")


def rate() -> None:
    """Times the whole update, with its momentum and with AdamW for the other weights, against the products' FLOPs."""
    job = _job(SHAPES["deep"].keys() | {"opt_type": "muon"}, 1)
    weights = {"params": job.model.init(0)}
    optimizer = job.train_step.optimizer
    arguments = weights, optimizer.init(weights), weights
    update = jax.jit(optimizer.update).lower(*arguments).compile(compiler_options(job.devices[0]))
    a, b = (jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) for shape in _BARE_SHAPES)
    product = bare_product("bfloat16")
    own_flops = update_flops(job)
    for _ in range(_TURNS):
        own = own_flops / _median_seconds(update, arguments, 3) / 1e9
        bare = 2 * a.size * b.shape[1] / _median_seconds(product, (a, b), 51) / 1e9
        print(f"{own:.0f} GFLOP/s, {own / bare:.0%} of a bare product's {bare:.0f}", flush=True)


def _job(keys: dict[str, Any], devices: int) -> Job:
    config = pyconfig.load(pyconfig.Request(overrides=keys | {"dataset_type": "synthetic"}))
    return build_job(config, jax.devices()[:devices])


def _median_seconds(function: Any, arguments: tuple[Any, ...], calls: int) -> float:
    seconds = timeit.repeat(lambda: jax.block_until_ready(function(*arguments)), number=1, repeat=calls)
    return statistics.median(seconds)


def main() -> None:
    suites = {"flops": flops, "rate": rate}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=suites)
    name = parser.parse_args().suite
    heap.keep_freed_memory()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", POD_DEVICES if name == "flops" else 1)
    suites[name]()


if __name__ == "__main__":
    main()
