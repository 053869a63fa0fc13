"""The laws against known ones and real ladders, tables as people save them, and a ladder that is trained."""

import json
import re
import shlex

import numpy as np
import pytest
import yaml

from MaxText import api, cli, pyconfig
from MaxText.errors import Refusal
from MaxText.experiments import shapes
from MaxText.experiments.law import Fit, Rung, check_target
from MaxText.experiments.mixing_law import MixingLaw, best_weights
from MaxText.experiments.results_file import read_rungs
from MaxText.training import sharing
from tests import kit
from tests.planning.compilers import marked, needs_gpu_compiler


def chinchilla(parameters, tokens):
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


LADDER = [
    Rung(size, size * ratio, chinchilla(size, size * ratio)) for size in (1e7, 3e7, 1e8, 3e8) for ratio in (10, 40, 160)
]


def write(path, rungs):
    path.write_text(
        "parameters,tokens,loss\n" + "".join(f"{size:.0f},{tokens:.0f},{loss:.5f}\n" for size, tokens, loss in rungs)
    )
    return path


def test_a_known_law_gives_its_compute_optimal_size(tmp_path):
    keys = [
        f"forecast_results_file={write(tmp_path / 'runs.csv', LADDER)}",
        f"forecast_output_file={tmp_path}/out.json",
    ]
    assert cli.main(["forecast", *keys, "target_flops=1e21", "dataset_type=synthetic"]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    best = (0.34 * 406.4 / (0.28 * 410.7)) ** (1 / 0.62) * (1e21 / 6) ** (0.28 / 0.62)  # Where the derivative is 0.
    assert result["parameters"] == pytest.approx(best, rel=0.03)
    assert 6 * result["parameters"] * result["tokens"] == pytest.approx(1e21, rel=1e-6)
    assert result["loss"] == pytest.approx(chinchilla(best, 1e21 / 6 / best), rel=1e-3)
    assert "Loss against compute" in (tmp_path / "out.html").read_text()

    config = pyconfig.load(pyconfig.Request.parse(shlex.split(result["command"])[2:]))
    assert shapes.Shape.of(config, {}).parameters == pytest.approx(best, rel=0.2)
    tokens = config.run.steps * config.batch.global_batch_size * config.batch.max_target_length
    assert tokens == pytest.approx(result["tokens"], rel=1e-4)


@pytest.mark.exhaustive
def test_the_days_lie_between_those_at_peak_speed_and_at_a_tenth_of_it(tmp_path):
    keys = {"forecast_results_file": write(tmp_path / "runs.csv", LADDER), "base_output_directory": tmp_path}
    keys |= {"compile_topology": "v5e-4", "per_device_batch_size": 2, "base_emb_dim": 1024, "base_mlp_dim": 2816}
    result = api.forecast(**keys, base_num_query_heads=8, base_num_kv_heads=8, target_flops=1e20)
    at_peak = 1e20 / (4 * 197e12) / 86400
    assert at_peak < result["days"] < 10 * at_peak


def test_a_ladder_of_models_that_saturate_gets_the_joint_law():
    def loss(parameters, tokens):
        return 1.6 + (6e4 / parameters + 6e5 / tokens) ** 0.45

    fit = Fit.of([Rung(size, tokens, loss(size, tokens)) for size in (2e4, 4e4, 8e4) for tokens in (5e5, 1e6, 4e6)])
    assert fit.law.loss(4e5, 4e6) == pytest.approx(loss(4e5, 4e6), rel=1e-3)


def test_real_ladders_are_forecast_from_their_runs_under_a_billion_parameters(reference_data):
    errors, inside = {}, 0
    for corpus in ("redpajama", "c4"):
        rungs = read_rungs(str(reference_data / "data" / "ladders" / f"{corpus}.csv"), kit.config().data)
        fit = Fit.of([rung for rung in rungs if rung.parameters < 1e9])
        for parameters, tokens, loss in (rung for rung in rungs if rung.parameters > 1e9):
            check_target(fit.rungs, parameters, tokens)
            errors[corpus, parameters, tokens] = abs(fit.law.loss(parameters, tokens) / loss - 1)
            low, high = fit.interval(parameters, tokens)
            inside += low < loss < high
            assert high - low < 0.2 * loss
    assert len(errors) == 6 and inside >= 5
    assert max(error for (corpus, size, _), error in errors.items() if corpus != "c4" or size < 2e9) < 0.015


@pytest.mark.slow
def test_the_interval_holds_the_truth_under_noise():
    rng = np.random.default_rng(0)
    inside = 0
    for _ in range(20):
        fit = Fit.of([rung._replace(loss=rung.loss * rng.normal(1, 0.005)) for rung in LADDER])
        low, high = fit.interval(3e9, 6e10)
        inside += low < chinchilla(3e9, 6e10) < high
        assert high / low < 1.2
    assert inside >= 18


@pytest.mark.parametrize(
    ("rungs", "target", "message"),
    [
        (LADDER[::3], (1e9, 2e10), "too few rungs"),
        (LADDER[:6], (1e9, 2e10), "too few rungs"),
        ([Rung(1e8 + 1e7 * index, 2e9 * (1 + index), 3) for index in range(8)], (1e9, 2e10), "too narrow"),
        ([rung._replace(loss=3) for rung in LADDER], (1e9, 2e10), "does not fall"),
        (LADDER, (1e9, 1e13), "tokens per parameter"),
        (LADDER, (1e17, 2e18), "too narrow for this target"),
    ],
)
def test_a_ladder_that_says_too_little_gets_no_number(rungs, target, message):
    with pytest.raises(Refusal, match=message):
        check_target(Fit.of(rungs).rungs, *target)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('Runs\n\nLoss, Tokens ,PARAMETERS,note\r\n3.125,"2,500,000,000","125,000,000",x\r\n', "utf-8-sig"),
        ("parameters;tokens;loss\n125.000.000;2,5E+09;3,125\n;;\n", "cp1252"),
        ("parameters\ttokens\tloss\n125M\t2\u202f500\u202f000\u202f000\t3.125\n", "utf-16"),
        ("parameters,tokens,loss,status\n1.25e8,2.5B,3.125,finished\n1e8,1e9,,diverged\n1e8,1e9,NaN,\n", "utf-8"),
    ],
)
def test_a_table_is_read_as_people_save_it(tmp_path, text, encoding):
    (tmp_path / "runs.csv").write_bytes(text.encode(encoding))
    assert read_rungs(str(tmp_path / "runs.csv"), kit.config().data) == [Rung(125e6, 2.5e9, 3.125)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1e8;1,250B;3", "line 2: tokens is '1,250b', which may be"),
        ("0.125;1e9;3", "line 2: parameters is '0.125', but should lie between"),
        ("1e8;1e9;", "line 2: loss is '', which is no positive number"),
        ("1e8;-1e9;3", "line 2: tokens is '-1e9'"),
    ],
)
def test_a_cell_in_doubt_is_refused_by_its_line(tmp_path, row, message):
    (tmp_path / "runs.csv").write_text(f"parameters;tokens;loss\n{row}\n")
    with pytest.raises(Refusal, match=message):
        read_rungs(str(tmp_path / "runs.csv"), kit.config().data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama3.1-8b", "gemma2-2b", "gemma3-1b", "deepseek2-16b", "qwen3-next-80b-a3b", "gpt2"]
)
def test_an_architecture_keeps_its_parts_at_every_size(name):
    config = pyconfig.load(pyconfig.Request(overrides={"model_name": name}))
    own = shapes.Shape.of(config, {})
    family = shapes.family(config)
    sizes = [shape.working_size for shape in family]
    assert len(family) > 60 and sizes == sorted(sizes)
    for shape in family:
        assert shape.spec.mixers_by_name.keys() == own.spec.mixers_by_name.keys()
        assert bool(shape.spec.moe) == bool(own.spec.moe)
    assert shapes.nearest(family, own.spec.embed, lambda shape: shape.spec.embed).parameters == pytest.approx(
        own.parameters, rel=0.15
    )


@pytest.mark.exhaustive
def test_a_ladder_branches_without_changing_its_runs_and_its_command_trains_the_target(keys, tmp_path, capsys):
    keys |= {"lr_schedule_type": "wsd", "wsd_decay_steps_fraction": 0.3, "warmup_steps": 4}
    result = api.forecast(**keys, ladder_flops=[1e9, 2e9, 5e9], target_flops=1e10)
    printed = capsys.readouterr().out
    assert printed.count("it branches from") == 6

    branch = tmp_path / "runs" / "S" / re.findall(r"trial \d+ of 9: (\S+)\n  it branches", printed)[-1]
    with sharing.programs():  # As in the ladder, so that it rounds alike.
        whole = api.train(
            branch / "config.yml", load_full_state_path="", run_name="all", base_output_directory=tmp_path
        )
    assert 0 < len(kit.metric(branch)) < whole.steps
    assert kit.metric(branch) == kit.metric(whole.folder)[-len(kit.metric(branch)) :]

    assert cli.main(shlex.split(result["command"])[1:]) == 0
    target = tmp_path / "runs" / "S-target"
    for name in ("parameters", "tokens", "flops"):
        assert kit.metric(target, f"total/{name}")[-1][1] == pytest.approx(result[name], rel=1e-6)
    assert result["flops"] == pytest.approx(1e10, rel=0.02)
    assert api.forecast(**keys, ladder_flops=[1e9, 2e9, 5e9], target_flops=1e10) == result


def launch_arguments(keys):
    ladder = {"ladder_flops": [1e9, 2e9, 5e9], "target_flops": 1e10, "sharding_tolerance": 9}
    return ["launch", *kit.arguments(ladder | {"launch_compile": False} | keys)]


@pytest.mark.slow
def test_launch_gives_a_ladder_one_job_whatever_its_seeds(keys, capsys):
    keys |= {"base_output_directory": "/data/runs", "launch_volumes": ["claim:/data"], "launch_image": "image"}
    keys |= {"compile_topology": "v5e-4", "per_device_batch_size": 1, "sweep_seeds": 2}
    assert cli.main(launch_arguments(keys)) == 0
    (manifest,) = yaml.safe_load_all(capsys.readouterr().out)
    pod = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    _, name, *arguments = pod["containers"][0]["command"]
    sent = pyconfig.load(pyconfig.Request.parse(arguments)).experiments
    assert (name, sent.ladder_flops, sent.sweep_seeds, sent.sweep_trial) == ("forecast", (1e9, 2e9, 5e9), 2, -1)


@pytest.mark.slow
def test_a_slurm_job_inherits_no_variable_that_checking_a_ladder_has_set(keys, tmp_path, monkeypatch):
    sbatch = tmp_path / "sbatch"
    sbatch.write_text('#!/bin/sh\necho "$TF_CPP_MIN_LOG_LEVEL" > "$0.seen"\n')
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("TF_CPP_MIN_LOG_LEVEL", "1")
    assert cli.main(launch_arguments(keys | {"launch_backend": "slurm"})) == 0
    assert (tmp_path / "sbatch.seen").read_text() == "1\n"


@pytest.mark.parametrize(
    ("own", "cause"),
    [
        ({"launch_options": ["--nodes=2-4"]}, "range of nodes"),
        ({"target_flops": 0}, "needs target_flops"),
        pytest.param({"ladder_flops": [1e6, 2e9]}, "buys a model", marks=pytest.mark.slow),
    ],
)
def test_launch_refuses_a_bad_ladder(keys, capsys, own, cause):
    assert cli.main(launch_arguments(keys | {"launch_backend": "slurm", "launch_dry_run": True} | own)) == 2
    assert cause in capsys.readouterr().err


@marked([*needs_gpu_compiler, pytest.mark.exhaustive])
def test_launch_compiles_each_size_of_a_ladder(keys):
    keys |= {"launch_backend": "slurm", "launch_dry_run": True, "launch_compile": True}
    keys |= {"compile_topology": "h100-8", "per_device_batch_size": 1}
    # A process of its own, in which nothing has started JAX yet.
    printed = kit.finish(kit.start(*launch_arguments(keys), env={"JAX_PLATFORMS": ""}))
    widths = set(re.findall(r"^\de\+09 +(\d+) ", printed, re.MULTILINE))
    assert printed.count("The job compiles for h100-8") == len(widths) >= 3


@pytest.mark.exhaustive
def test_two_hosts_train_the_ladder_that_launch_submits(keys, tmp_path, capsys):
    keys |= {"launch_backend": "slurm", "launch_dry_run": True, "per_device_batch_size": 4}
    assert cli.main(launch_arguments(keys | {"forecast_output_file": tmp_path / "forecast.json"})) == 0
    (command,) = re.findall(r" -m MaxText (forecast .*?)(?: &)?$", capsys.readouterr().out, re.MULTILINE)
    for process in kit.start_hosts(2, *shlex.split(command)):
        kit.finish(process)
    result = json.loads((tmp_path / "forecast.json").read_text())
    rungs = read_rungs(str(tmp_path / "runs" / "S" / "results.csv"), kit.config().data)
    assert len(rungs) == 9
    assert result["loss"] == pytest.approx(Fit.of(rungs).law.loss(result["parameters"], result["tokens"]), rel=1e-3)


def test_the_best_mixture_of_known_laws_is_found_within_its_limits():
    # Without transfer, each weight is best in proportion to its set's slope.
    slopes = np.array([0.1, 0.2, 0.3])
    weights = 0.02 + 0.94 * np.random.default_rng(0).dirichlet(np.ones(3), 10)
    laws = [MixingLaw.fit(weights, own) for own in (3 - slopes * np.log(weights)).T]
    assert best_weights(laws, np.zeros(3), np.ones(3)) == pytest.approx(slopes / 0.6, abs=0.01)
    assert best_weights(laws, np.zeros(3), np.array([1, 1, 0.1])) == pytest.approx([0.3, 0.6, 0.1], abs=0.01)
