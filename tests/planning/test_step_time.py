"""The price of a compiled program, against sums by hand."""

import jax
import jax.numpy as jnp
import pytest

from MaxText.parallel.topology import Topology
from MaxText.planning import step_time, traffic
from MaxText.planning.hlo import Program
from MaxText.planning.step_time import Speeds
from tests import kit

# At their shares of these peaks, a FLOP, a byte of memory and a byte on a link each take a second. Between slices, ten.
SPEEDS = Speeds(
    1 / step_time._MATMUL_SHARE, 1 / step_time._MEMORY_SHARE, *(x / step_time._LINK_SHARE for x in (1, 0.1))
)
TWO_SLICES = [0] * 4 + [1] * 4


def parsed(*lines, **computations):
    computations = {f"%{name}": own for name, own in computations.items()} | {"ENTRY %main": lines}
    return Program(
        "".join(f"{name} () -> () {{\n  " + "\n  ".join(own) + "\n}\n" for name, own in computations.items())
    )


def seconds(program):
    return {cause: round(own) for cause, own in step_time.estimate(program, SPEEDS, TWO_SLICES).seconds.items()}


def test_the_flops_of_a_compiled_loop_are_those_of_the_formula():
    looped = jax.jit(lambda x, w: jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=5)[0])
    program = Program(looped.lower(jnp.ones((8, 16)), jnp.ones((16, 16))).compile().as_text())
    cost = step_time.estimate(program, SPEEDS, [0], least_flops=30000)
    assert cost.flops == 5 * 2 * 8 * 16 * 16
    assert cost.seconds[step_time.UNSEEN] == pytest.approx(30000 - cost.flops)


def test_a_fusion_moves_only_the_slices_that_it_touches():
    program = parsed(
        "%a = f32[100,10]{1,0} parameter(0)",
        "%f = f32[100,10]{1,0} fusion(%a, %a), kind=kLoop, calls=%fused",
        fused=[
            "%p = f32[100,10]{1,0} parameter(0)",
            "%q = f32[100,10]{1,0} parameter(1)",
            "%s = f32[1,10]{1,0} slice(%p), slice={[0:1], [0:10]}",
            "ROOT %u = f32[100,10]{1,0} dynamic-update-slice(%q, %s)",
        ],
    )
    assert seconds(program) == {step_time.MEMORY_BOUND: 80}


@pytest.mark.parametrize(
    ("window", "left", "right", "result", "terms"),
    [
        ("dim_labels=bf_io->bf", "512,256", "256,128", "512,128", 256),
        ("window={size=4 pad=3_3 rhs_reversal=1}, dim_labels=bf0_i0o->b0f", "512,256,1", "256,4,32", "512,4,32", 256),
        ("window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf", "4,128,256", "4,256,128", "4,128,128", 256),
        ("window={size=4}, dim_labels=b0f_0io->b0f", "512,4,64", "4,64,128", "512,1,128", 256),
    ],
)
def test_a_matmul_written_as_a_convolution(window, left, right, result, terms):
    program = parsed(
        f"%a = bf16[{left}]{{1,0:T(8,128)(2,1)}} parameter(0)",
        f"%b = bf16[{right}] parameter(1)",
        f"%c = bf16[{result}]{{1,0:T(8,128)(2,1)}} convolution(%a, %b), {window}",
    )
    assert step_time.estimate(program, SPEEDS, [0]).flops == 2 * 512 * 128 * terms


@pytest.mark.parametrize(
    ("groups", "waited"),
    [
        ("{{0,1,2,3},{4,5,6,7}}", 3000 - 800),
        ("[2,4]<=[8]", 3000 - 800),
        ("mesh['a'=2,'b'=4] {'b'}", 3000 - 800),
        ("[2,4]<=[4,2]T(1,0)", 10000 - 800),
        ("mesh['a'=2,'b'=4], device_ids=([4,2]T(1,0)) {'b'}", 10000 - 800),
    ],
)
def test_a_collective_costs_only_the_wait_for_it(groups, waited):
    program = parsed(
        "%x = f32[250]{0} parameter(0)",
        "%y = f32[100]{0} parameter(1)",
        f"%start = ((f32[250]{{0}}), f32[1000]{{0}}) all-gather-start(%x), replica_groups={groups}, dimensions={{0}}",
        "%meanwhile = f32[100]{0} copy(%y)",
        "%done = f32[1000]{0} all-gather-done(%start)",
    )
    assert seconds(program) == {step_time.MEMORY_BOUND: 800, "waiting for all-gather": waited}


def test_an_asynchronous_collective_is_not_counted_with_its_operands():
    program = parsed(
        "%x = bf16[64]{0} parameter(0)",
        "%s = ((bf16[64]{0}, bf16[64]{0}), (bf16[8]{0}, bf16[8]{0})) reduce-scatter-start(%x, %x), dimensions={0}",
        "%r = ((bf16[64]{0}), bf16[64]{0}) all-reduce-start(%x), replica_groups={}",
    )
    assert traffic.collective_bytes(program) == {"reduce-scatter": 256, "all-reduce": 256}


@pytest.mark.parametrize(
    ("name", "share"),
    [("v5e-256", 1), ("v5e-128", 0.75), ("v6e-16", 0.5), ("v5p-128", 1), ("v5p-8", 1 / 3), ("h100-8", 1)],
)
def test_a_slice_without_wraparound_has_fewer_links(name, share):
    topology = Topology.from_keys(kit.config(compile_topology=name).planning)
    assert Speeds.of_topology(topology).link == pytest.approx(share * 1e9 * topology.accelerator.link_gb_per_s)
