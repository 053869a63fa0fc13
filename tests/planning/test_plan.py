import json
import re
import types

import jax
import psutil
import pytest
import yaml

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.model.build import build_model
from MaxText.parallel.topology import Topology
from MaxText.planning import search
from MaxText.planning.estimates import Workload
from MaxText.pyconfig import Request, load
from tests import kit
from tests.planning.compilers import SMALL, marked, needs_tpu_compiler


def plan(capsys, exit_code=0, **keys):
    with kit.on_devices(2):
        assert cli.main(["plan", *kit.arguments(keys)]) == exit_code
    captured = capsys.readouterr()
    return captured.out + captured.err


@pytest.mark.slow
def test_less_memory_gives_a_leaner_plan_that_the_compiler_confirms(capsys):
    keys = kit.TINY | {"global_batch_size": 512, "max_target_length": 128}
    roomy = plan(capsys, **keys)
    assert "Step times are estimates" in roomy
    assert "remat_policy=none per_device_batch_size=256.0 gradient_accumulation_steps=1" in roomy.splitlines()[-1]
    limit = 0.03 * 2**30
    tight = plan(capsys, auto_config_memory_fraction=limit * 8 / psutil.virtual_memory().total, **keys)
    assert float(re.search(r"\*.* ([\d.]+) GiB compiled", tight)[1]) <= 0.03
    assert tight.splitlines()[-1] != roomy.splitlines()[-1]


def test_a_plan_keeps_a_mesh_size_that_is_set_to_its_default(capsys):
    keys = kit.TINY | {"global_batch_size": 1}  # Two devices can share one sequence only by tensor parallelism.
    assert "No layout" in plan(capsys, 2, ici_tensor_parallelism=1, **keys)
    assert "ici_tensor_parallelism=2" in plan(capsys, **keys).splitlines()[-1]


def best_layout(topology, sequences, length, **keys):
    """By the rough estimate alone, among those that it expects to fit."""
    config = load(Request(overrides={"model_name": "llama3.1-8b", "max_target_length": length} | keys))
    described = Topology.from_keys(kit.config(compile_topology=topology).planning)
    hardware = search._described_hardware(config, described)
    work = Workload.of(build_model(config, jax.devices()[:1]), sequences, length)
    best = next(each for each in search._allowed(config, work, hardware) if each.memory <= hardware.memory)
    return best.overrides(work, hardware)


def test_a_plan_splits_the_rows_only_where_the_batch_cannot_be_split():
    assert best_layout("h100-8", 8, 8192)["ici_sequence_parallelism"] == 1
    long = best_layout("h100-16", 1, 131072, ici_tensor_parallelism=1)
    assert (long["ici_sequence_parallelism"], long["dcn_sequence_parallelism"]) == (8, 2)
    assert long["per_device_batch_size"] == 1 / 16


@pytest.mark.slow
def test_the_compiled_program_decides_between_layouts_that_the_estimate_cannot_tell_apart(capsys, monkeypatch):
    def estimate_step(job, _):
        return types.SimpleNamespace(total=1.0 if job.model.execution.layout.size(["tensor"]) == 2 else 2.0)

    monkeypatch.setattr(search.preview, "estimate_step", estimate_step)
    monkeypatch.setattr(search, "_CLOSE", 100)
    output = plan(capsys, **kit.TINY, global_batch_size=512, sharding_tolerance=9)
    assert not re.search(r"compiling (.*?),", output)[1].startswith("tensor")
    assert "ici_tensor_parallelism=2" in output.splitlines()[-1]


def test_a_model_that_cannot_fit_gets_the_shortfall_and_a_topology(capsys):
    output = plan(capsys, 2, model_name="llama2-70b", global_batch_size=256)
    assert re.search(r"GiB more than.*\n.*smallest topology that would do is v5e-(128|256)", output)


def test_auto_config_prints_its_choices_and_keeps_them_on_resume(tmp_path, capsys):
    keys = {
        "auto_config": True,
        "auto_config_reference_batch": 2,
        "learning_rate_schedule_steps": 40,
        "log_config": False,
    }
    kit.train(tmp_path, steps=2, **keys)
    first = capsys.readouterr().out
    assert "auto_config: learning_rate=0.02\n" in first
    assert "auto_config: warmup_steps=2\n" in first
    kit.train(tmp_path, steps=3, **keys)
    second = capsys.readouterr().out
    assert "planning" in first and "planning" not in second
    assert re.findall("auto_config: .*", first) == re.findall("auto_config: .*", second)
    assert kit.metric(tmp_path / "run", "learning/current_learning_rate")[2] == (2, pytest.approx(0.02))


def test_lunas_file_is_translated(reference_data, tmp_path):
    path = reference_data / "reference" / "luna_100m.yaml"
    keys = load(Request(str(path), {"data_path": "here", "tokenizer_path": "there"})).flat()
    names = "grain_train_files tokenizer_path run_name base_emb_dim head_dim max_train_tokens global_batch_size adam_b2"
    assert [keys[name] for name in names.split()] == ["here", "there", "luna-100m", 768, 64, 4515286950, 120, 0.95]
    assert keys["cosine_learning_rate_final_fraction"] == pytest.approx(0.1)
    luna = yaml.safe_load(path.read_text())
    (tmp_path / "luna.yaml").write_text(
        json.dumps(luna | {"auto_config": False, "batch": luna["batch"] | {"grad_accum": 3}})
    )
    with pytest.raises(Refusal, match="12 x grad_accum=3 is not global_batch=120"):
        load(Request(str(tmp_path / "luna.yaml")))


@pytest.mark.slow
def test_lunas_file_trains(reference_data, tmp_path):
    data = next((reference_data / "data" / "litdata").rglob("index.json")).parent
    paths = {"data_path": data, "out_dir": tmp_path / "luna", "tokenizer_dir": ""}
    small = {
        key: kit.TINY[key] for key in kit.TINY.keys() - {"dtype", "vocab_size", "base_num_kv_heads", "learning_rate"}
    }
    keys = paths | small | {"base_num_kv_heads": 4, "global_batch_size": 30, "steps": 2}
    output = kit.finish(kit.start("train", reference_data / "reference" / "luna_100m.yaml", *kit.arguments(keys)))
    for line in (
        "pin_memory and compile",
        "auto_config: learning_rate=0.0003",
        "auto_config: dtype=float32",
        "completed step: 1",
    ):
        assert output.count(line) == 1


@marked(needs_tpu_compiler)
def test_a_plan_splits_a_physical_axis_of_the_slice_where_it_must():
    keys = kit.TINY | SMALL | {"compile_topology": "v5e-16", "global_batch_size": 8}
    overrides = kit.finish(kit.start("plan", *kit.arguments(keys))).splitlines()[-1]
    assert "ici_tensor_parallelism=2" in overrides and "allow_split_physical_axes=True" in overrides
