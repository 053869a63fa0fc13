"""What a user sees of a job that cannot be compiled, or is too large, or is stopped."""

import signal
import subprocess
import sys

import jax
import pytest

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.kernels import compiler
from MaxText.planning import search
from MaxText.training import job as compiling
from tests import kit
from tests.planning.compilers import marked, needs_tpu_compiler

# Runs a command whose compiler never returns, and like the real one lets Python handle no signal in its thread.
ENDLESS_COMPILE = """
import ctypes, sys, jax
from MaxText import cli

def forever(*arguments):
    print("compiling", flush=True)
    while True:
        ctypes.CDLL(None).sleep(300)

jax.stages.Lowered.compile = forever
sys.exit(cli.main(sys.argv[1:]))
"""


def refusal(capsys, command, **keys):
    with kit.on_devices(1):
        assert cli.main([command, *kit.arguments(keys)]) == 2
    return capsys.readouterr().err


@pytest.fixture
def broken_compiler(monkeypatch):
    def fail(*arguments):
        raise jax.errors.JaxRuntimeError("INTERNAL: RET_CHECK failure (some_pass.cc:1)\n" + "frame\n" * 500)

    monkeypatch.setattr(jax.stages.Lowered, "compile", fail)


@pytest.mark.parametrize("command", ["train", "train_compile", "plan"])
def test_a_compilers_error_is_a_short_message(command, tmp_path, capsys, broken_compiler):
    last = refusal(capsys, command, **kit.run_keys(tmp_path)).partition("error: ")[2]
    assert "rejects this job: INTERNAL: RET_CHECK" in last
    assert len(last) < 700


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("Ran out of memory in memory space vmem. Scoped allocation with size 18.50M and limit 16.00M", "sa_block_"),
        (
            "XLA:TPU compile permanent error.\nRan out of memory in memory space vmem. Used 130.00M of 128.00M",
            "sa_block_",
        ),
        ("Allocation (size=150.00M) would exceed memory (size=128.00M) :: #allocation2 [space=vmem]", "sa_block_"),
        ("E1001: CompileTimeScopedVmemOom:\nRan out of VMEM. Scoped allocation with size 40.00M", "sa_block_"),
        ("Ran out of memory in memory space hbm. Used 20.50G of 15.75G hbm.\nProgram vmem requirement 9M", "20.50 GiB"),
    ],
)
def test_a_kernels_fast_memory_is_not_taken_for_the_devices(error, advice):
    def trace():
        raise NotImplementedError(f"RESOURCE_EXHAUSTED: {error}")

    with pytest.raises(Refusal, match=advice):
        compiler.compile_program(trace, jax.devices()[0])


def test_a_plan_goes_on_after_a_layout_that_the_compiler_rejects(capsys, monkeypatch):
    def compile_step(job):
        if job.model.execution.layout.size(["tensor"]) == 2:
            raise compiler.CompilerError("No.")
        return compiling.compile_step(job)

    monkeypatch.setattr(search, "compile_step", compile_step)
    with kit.on_devices(2):
        assert cli.main(["plan", *kit.arguments(kit.TINY), "global_batch_size=8"]) == 0
    captured = capsys.readouterr()
    assert "that layout is left out" in captured.err
    assert captured.out.count("\ncompiling ") == 2
    assert "ici_tensor_parallelism=1" in captured.out.splitlines()[-1]


@pytest.mark.parametrize(
    "keys",
    [{"base_emb_dim": 2**20, "base_mlp_dim": 2**20}, {"per_device_batch_size": 10**6, "max_target_length": 10**6}],
    ids=str,
)
def test_a_job_that_is_far_too_large_is_refused_before_it_takes_memory(keys, tmp_path, capsys):
    assert "each device needs at least" in refusal(capsys, "train", **kit.run_keys(tmp_path, **keys))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_ulimit_counts_as_the_memory(tmp_path):
    keys = ["model_name=llama2-7b", "dataset_type=synthetic", "run_name=x", f"base_output_directory={tmp_path}"]
    limited = ["bash", "-c", f'ulimit -v {8 << 20} && exec "$@"', "--", sys.executable, "-m", "MaxText", "train"]
    environment = {"JAX_PLATFORMS": "cpu", "MALLOC_ARENA_MAX": "1"}
    result = subprocess.run([*limited, *keys], cwd=kit.ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "and has 8.00" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train_compile", "train"])
def test_sigterm_ends_a_compile(command, tmp_path):
    program = [sys.executable, "-c", ENDLESS_COMPILE, command, *kit.arguments(kit.run_keys(tmp_path))]
    with subprocess.Popen(program, cwd=kit.ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "compiling\n" in process.stdout
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()


@marked(needs_tpu_compiler)
def test_a_flag_that_the_tpu_compiler_does_not_know_is_refused(capsys):
    keys = kit.TINY | {"compile_topology": "v5e-4", "compiler_flags": ["--xla_tpu_no_such_flag=1"]}
    assert "does not take these compiler_flags" in refusal(capsys, "train_compile", **keys)
