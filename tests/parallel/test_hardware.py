"""The table of accelerators, and what is done differently on each kind of host."""

import os

import pytest

from MaxText import private
from MaxText.errors import Refusal
from MaxText.parallel import compiler_flags, hardware, heap, host_memory, runtime
from MaxText.parallel.topology import Topology
from tests import kit


@pytest.fixture(autouse=True)
def private_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def topology(name, **keys):
    return Topology.from_keys(kit.config(compile_topology=name, **keys).planning)


@pytest.mark.parametrize(
    ("device_kind", "tflops"),
    [
        ("TPU v5 lite", 197),
        ("TPU v5e", 197),
        ("TPU v5", 459),
        ("TPU v5p", 459),
        ("TPU v6 lite", 918),
        ("TPU7x", 2307 / 2),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA B200", 2250),
        ("NVIDIA GB200", 2500),
        ("cpu", None),
    ],
)
def test_a_device_has_its_makers_peak(device_kind, tflops):
    assert hardware.peak_tflops(device_kind) == tflops


@pytest.mark.parametrize(
    ("name", "slices", "hosts_per_slice", "devices_per_slice"),
    [
        ("v5e-8", 1, 2, 8),
        ("v6e-8", 1, 2, 8),
        ("v5p-128", 1, 16, 64),
        ("tpu7x-128", 1, 16, 128),
        ("a3", 1, 1, 8),
        ("a100-4", 1, 1, 4),
        ("h100-mega-80gb-8", 1, 1, 8),
        ("h200-32", 4, 1, 8),
        ("gb200-72", 1, 18, 72),
    ],
)
def test_a_topology_has_the_hosts_of_its_node_pool(name, slices, hosts_per_slice, devices_per_slice):
    found = topology(name)
    assert (found.slices, found.hosts_per_slice, found.devices_per_slice) == (
        slices,
        hosts_per_slice,
        devices_per_slice,
    )


@pytest.mark.parametrize(("platform", "tuned"), [("cpu", True), ("gpu", False), ("tpu", False)])
def test_the_allocator_is_tuned_on_a_cpu_alone(platform, tuned, monkeypatch):
    calls = []
    monkeypatch.setattr(heap, "keep_freed_memory", lambda: calls.append(1))
    runtime._prepare(kit.config().runtime, platform, tpu_chips=0)
    assert bool(calls) == tuned


def test_flags_for_tpus_do_not_reach_another_compiler(capsys):
    before = os.environ["XLA_FLAGS"]
    compiler_flags.add_checked(["--xla_tpu_scoped_vmem_limit_kib=1", "--xla_enable_async_all_gather=true"], "cpu")
    assert os.environ["XLA_FLAGS"] == before
    assert "2 of the compiler_flags are for TPUs" in capsys.readouterr().err


def test_a_flag_that_would_abort_the_process_is_refused():
    with pytest.raises(Refusal, match="xla_no_such_flag"):
        compiler_flags.add_checked(["--xla_no_such_flag=1"], "cpu")


def test_a_gpu_that_jax_could_not_start_is_not_passed_over(monkeypatch):
    monkeypatch.setattr(private, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(runtime, "has_cuda_plugin", lambda: True)
    monkeypatch.setattr(type(runtime.jax.config), "values", {"jax_platforms": None})
    del os.environ["JAX_PLATFORMS"]
    runtime._check_for_an_idle_gpu("cpu")
    with pytest.raises(Refusal, match="DEVICE=gpu-cuda12"):
        runtime._check_for_an_idle_gpu("auto")


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/pod/box", "pod/memory.max"), ("4:memory:/box", "memory/box/memory.limit_in_bytes")]
)
def test_a_containers_limit_counts_as_the_memory(membership, file, tmp_path, monkeypatch):
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("1000000\n")
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    assert host_memory.total() == host_memory.total_with_swap() == 1000000
