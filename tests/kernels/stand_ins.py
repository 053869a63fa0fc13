"""Lets the CPU run what only a GPU has: Pallas's GPU kernels, the ragged all-to-all, and a race of kernels."""

import contextlib
import importlib.util
import os
import signal
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from MaxText.kernels import problems
from MaxText.kernels.attention import AttentionKernel
from MaxText.kernels.grouped_matmul.batched import Batched
from MaxText.planning import kernel_choice

needs_tokamax = pytest.mark.skipif(not importlib.util.find_spec("tokamax"), reason="needs the tokamax extra")
CPU_CANDIDATES = {
    "attention": ("splash", "blockwise"),
    "grouped_matmul": ("batched", "loop"),
    "expert_exchange": ("ragged", "padded"),
}


@contextlib.contextmanager
def interpreted_hopper(detect_races):
    """Runs Mosaic GPU kernels in JAX's interpreter, where unwritten memory is NaN.

    The interpreter leaves out tokamax's inline barriers and fences, and so would take their absence for races. Its
    forward pass gets a block for each tile and a buffer for each of up to 512 keys, so that it needs none of them.
    """
    from jax._src.pallas.mosaic_gpu.interpret import params
    from jax.experimental.pallas import mosaic_gpu
    from tokamax._src import gpu_utils
    from tokamax._src.ops.attention import pallas_mosaic_gpu_kernel_sm90 as forward

    h100 = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 16, "gpu")
    without_reuse = forward.Config(block_q=64, block_kv=128, num_stages=4, persistent=True)
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=h100)),
        params.force_gpu_interpret_mode(params.InterpretGPUParams(detect_races=detect_races, inline_mgpu="ignore")),
        mock.patch.object(gpu_utils, "_compute_capability", return_value=9.0),
        mock.patch.object(gpu_utils, "has_mosaic_gpu_support", return_value=True),
        mock.patch.object(forward, "get_heuristics_config", return_value=without_reuse),
        mock.patch("tokamax._src.mosaic_gpu.backend", **{"get_default_device.return_value.core_count": 16}),
        mock.patch.multiple(mosaic_gpu, max=lambda x, axis, **_: x.max(axis), sum=lambda x, axis, **_: x.sum(axis)),
    ):
        yield


def ragged_all_to_all(operand, output, input_offsets, send_sizes, output_offsets, recv_sizes, *, axis_name):
    """Does what JAX's documentation says of it, and gives NaN if the two ends disagree about a size."""
    operands = lax.all_gather(operand, axis_name)
    sources, sizes, targets = (
        lax.all_to_all(x, axis_name, 0, 0, tiled=True) for x in (input_offsets, send_sizes, output_offsets)
    )
    within = jnp.arange(len(output))[:, None] - targets
    arrives = (within >= 0) & (within < sizes)
    part = arrives.argmax(1)
    rows = operands[part // (len(sizes) // len(operands)), sources[part] + jnp.arange(len(output)) - targets[part]]
    is_sound = (sizes == recv_sizes).all() & (arrives.sum() == sizes.sum()) & (arrives.sum(1) <= 1).all()
    return jnp.where(is_sound, jnp.where(arrives.any(1)[:, None], rows, output), jnp.nan)


@contextlib.contextmanager
def ragged_exchange_on_cpus(collective=ragged_all_to_all):
    with (
        mock.patch.object(lax, "ragged_all_to_all", collective),
        mock.patch("MaxText.kernels.exchange._RAGGED", {"cpu"}),
    ):
        yield


@contextlib.contextmanager
def racing_on_cpus(**faults):
    """Gives the CPU several candidates. `faults` has what goes wrong in `splash`, `blockwise` or `batched`.

    Interpreting splash is slow, so the blockwise kernel runs under its name.
    """
    on_a_device = AttentionKernel.on_a_device
    weight_grad = Batched.weight_grad

    def faulty(name, result):
        if faults.get(name) == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if faults.get(name) == "does not compile":
            raise NotImplementedError("there is no such instruction")
        return result.at[:, -1].multiply(0.5) if faults.get(name) == "wrong" else result

    def attend(kernel, name, *rest):
        output = on_a_device(kernel, "blockwise", *rest)
        return output if problems.are_collected() else faulty(name, output)

    with (
        mock.patch.dict(kernel_choice.CANDIDATES, cpu=CPU_CANDIDATES),
        mock.patch.object(AttentionKernel, "on_a_device", attend),
        mock.patch.object(Batched, "weight_grad", lambda *operands: faulty("batched", weight_grad(*operands))),
    ):
        yield
