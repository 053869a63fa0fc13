"""What `auto` chooses, how it steps down, and that a run keeps its choice."""

import json
import os
import shutil

import pytest

from MaxText import pyconfig
from MaxText.errors import Refusal
from MaxText.kernels.compiler import CompilerError, OutOfMemory
from MaxText.model.remat import kept_tensors
from MaxText.parallel import host_memory
from MaxText.parallel.topology import Topology
from MaxText.planning import estimates, fit, tuning
from MaxText.store.run_store import RunStore
from MaxText.training.job import Tuning, build_job, rows_are_packed
from tests import kit
from tests.planning.compilers import marked, needs_gpu_compiler, needs_tpu_compiler

AUTO = {"scan_layers": "auto", "remat_policy": "auto", "learning_rate_schedule_steps": 6}
LLAMA2 = {"model_name": "llama2-7b", "compile_topology": "v5e-256", "per_device_batch_size": 2}
LLAMA3 = {"model_name": "llama3.1-8b", "per_device_batch_size": 1, "max_target_length": 8192}


def job_for(**keys):
    config = pyconfig.load(pyconfig.Request(overrides=keys))
    return build_job(config, Topology.from_keys(config.planning).compiler_devices(), rows_are_packed(config))


def first_choice(**keys):
    return tuning.candidates(job_for(**keys), {})[0]


def share_recomputed(job):
    memory = job.tuned(tuning.candidates(job, {})[0]).model.execution.memory
    kept = None if memory.remat_policy == "none" else kept_tensors(memory)
    length = job.plan.length
    full = estimates.recomputed_flops(job.model.spec, length, ())
    return estimates.recomputed_flops(job.model.spec, length, kept) / full


def kept_tuning(folder):
    return json.loads((folder / "run" / "tuning.json").read_text())["keys"]


def test_recomputed_flops_follow_the_formula():
    spec = kit.job().model.spec
    qkv = 2 * 32 * (32 + 16 + 16)
    scores_and_values = 2 * 2 * 32 * 16 / 2
    out = 2 * 32 * 32
    gate_and_up = 2 * 2 * 32 * 48
    # The last product of a layer is not computed again: no gradient needs its result.
    assert estimates.recomputed_flops(spec, 16, ()) == pytest.approx(
        2 * (qkv + scores_and_values + out + gate_and_up), rel=0.01
    )
    kept = kept_tensors(kit.config(remat_policy="save_dot_with_context_except_mlp").memory)
    assert estimates.recomputed_flops(spec, 16, kept) == 2 * gate_and_up


@marked(needs_tpu_compiler)
def test_a_tpu_recomputes_more_as_the_batch_grows():
    shares = [share_recomputed(job_for(**LLAMA2 | {"per_device_batch_size": size})) for size in (1, 2, 4, 16)]
    assert shares == sorted(shares)
    assert shares[1] <= 0.5
    assert shares[-1] == 1


@marked(needs_gpu_compiler)
def test_a_gpu_with_room_neither_scans_nor_recomputes():
    assert share_recomputed(job_for(**LLAMA3, compile_topology="h100-8")) <= 0.5
    short = LLAMA3 | {"max_target_length": 2048}
    assert first_choice(**short, compile_topology="h100-8").keys == {"scan_layers": False, "remat_policy": "none"}


@marked(needs_tpu_compiler)
def test_what_the_user_sets_wins(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    keys = LLAMA3 | {"compile_topology": "v6e-256"}
    free = first_choice(**keys)
    assert free.keys["sa_block_q"] == 1024 and free.keys["sa_use_fused_bwd_kernel"]
    assert free.compiler_options["xla_tpu_overlap_compute_collective_tc"]
    assert "xla_tpu_enable_async_collective_fusion" not in free.compiler_options  # It is unsafe on a v6e.

    assert first_choice(**keys, remat_policy="full", scan_layers=True, sa_block_q=512).keys == {}
    os.environ["LIBTPU_INIT_ARGS"] = "--xla_tpu_overlap_compute_collective_tc=false"
    own_flags = first_choice(**keys)
    assert own_flags.compiler_options == {}
    assert "sa_block_q" not in own_flags.keys  # Large blocks need a flag of ours.


@pytest.mark.parametrize(("rows", "scanned"), [(1, True), (64, False)])
def test_a_cpu_unrolls_a_deep_model_only_for_long_steps(rows, scanned, monkeypatch):
    monkeypatch.setattr(host_memory, "total", lambda: 2**40)
    job = kit.job(**AUTO, base_num_decoder_layers=30, max_target_length=1024, per_device_batch_size=rows)
    assert tuning.candidates(job, {})[0].keys == {"scan_layers": scanned, "remat_policy": "none"}


@pytest.mark.parametrize(
    ("mixer", "devices", "is_concurrent"), [("mamba2", 1, True), ("mamba2", 2, False), ("attention", 1, False)]
)
def test_one_cpu_runs_the_matmuls_of_a_recurrent_mixer_side_by_side(mixer, devices, is_concurrent):
    options = kit.job(devices, token_mixers=[mixer], sharding_tolerance=1).compiler_options
    assert ("CONCURRENCY" in options.get("xla_cpu_scheduler_type", "")) == is_concurrent


def test_a_choice_that_does_not_fit_steps_down(tmp_path, monkeypatch, capsys):
    compile_step = fit.compile_step

    def only_the_leanest(job):
        if job.tuning.keys["remat_policy"] != "full":
            raise OutOfMemory(3 * 2**30)
        return compile_step(job)

    monkeypatch.setattr(fit, "compile_step", only_the_leanest)
    kit.train(tmp_path, steps=1, **AUTO)
    assert [line for line in capsys.readouterr().out.splitlines() if line.startswith("auto: ")] == [
        "auto: scan_layers=False remat_policy=none",
        "auto: that needs 3.00 GiB on each device, so a leaner setting follows",
        "auto: scan_layers=True remat_policy=full",
    ]
    assert kept_tuning(tmp_path) == {"scan_layers": True, "remat_policy": "full"}


def test_the_compilers_own_figure_decides(monkeypatch):
    job = kit.job(remat_policy="full")
    monkeypatch.setattr(fit, "memory_limit", lambda job: 1000)
    with pytest.raises(OutOfMemory, match="does not fit"):
        fit.compile_first_that_fits(job, [Tuning()])


def test_a_choice_that_the_compiler_rejects_gives_way_loudly(capsys):
    job = kit.job(remat_policy="full")
    unknown = Tuning(compiler_options={"xla_no_such_option": True})
    tuned, _ = fit.compile_first_that_fits(job, [unknown])
    assert tuned.tuning == Tuning()
    assert "auto falls back to plainer settings" in capsys.readouterr().err
    with pytest.raises(CompilerError, match="xla_no_such_option"):
        fit.compile_step(job.tuned(unknown))


def test_a_resume_keeps_the_choice_where_auto_would_now_choose_otherwise(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as scarce:
        scarce.setattr(host_memory, "total", lambda: 2**16)
        kit.train(tmp_path, steps=2, **AUTO)
    capsys.readouterr()
    resumed = kit.train(tmp_path, **AUTO)
    assert "auto: scan_layers=True remat_policy=full" in capsys.readouterr().out
    assert resumed.loss == kit.train(tmp_path, run_name="straight", remat_policy="full").loss

    kit.train(tmp_path, steps=7, **AUTO | {"remat_policy": "minimal", "learning_rate_schedule_steps": 7})
    assert "auto chooses anew" in capsys.readouterr().out
    assert kept_tuning(tmp_path).keys() == {"scan_layers"}


@pytest.fixture
def released_run(tmp_path):
    """A run with a checkpoint and no tuning.json."""
    shutil.copytree(kit.ROOT / "tests" / "store" / "format_1" / "run", tmp_path / "run")
    return RunStore.named(kit.config(base_output_directory=str(tmp_path), run_name="run").run)


@marked(needs_tpu_compiler)
def test_a_run_from_before_tunings_keeps_full_remat_and_no_flags(released_run):
    kept = tuning.for_run(job_for(**LLAMA2), released_run)[0]
    assert kept == Tuning({"scan_layers": True, "remat_policy": "full"})


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), ('{"format": 3}', "a newer maxloom")])
def test_a_record_that_cannot_be_read_is_refused(released_run, text, message):
    (released_run.path / "tuning.json").write_text(text)
    with pytest.raises(Refusal, match=message):
        tuning.for_run(kit.job(), released_run)
