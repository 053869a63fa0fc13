"""A sweep's trials are ordinary runs that share their programs, and its table outlives kills and growth."""

import csv
import json
import re
import shlex
import time

import pytest
import yaml

from MaxText import api, cli, pyconfig
from MaxText.errors import Refusal
from MaxText.experiments import trials
from MaxText.training import job, sharing
from tests import kit


def arguments(keys):
    return kit.arguments({key: json.dumps(value) if isinstance(value, dict) else value for key, value in keys.items()})


def table(folder):
    with open(folder / "results.csv", newline="") as file:
        return list(csv.DictReader(file))


def planned(**keys):
    request = pyconfig.Request.parse(arguments(keys))
    config = pyconfig.load(request)
    return trials.plan(request, config, trials.variants_of_sweep(config), {})


@pytest.fixture
def compiled(monkeypatch):
    """The names of the programs that jobs have compiled."""
    names = []
    compile_program = job.compile_program

    def noting(trace, *rest, **more):
        names.append(trace.__name__)
        return compile_program(trace, *rest, **more)

    monkeypatch.setattr(job, "compile_program", noting)
    return names


@pytest.mark.slow
def test_a_grid_compiles_once_gives_ordinary_runs_and_grows(keys, tmp_path, compiled, capsys):
    keys |= {"dropout_rate": 0.1}
    grid = {"sweep": {"learning_rate": [0.003, 0.01, 1e30]}, "sweep_seeds": 2}
    assert cli.main(["sweep", *arguments(keys | grid)]) == 0
    assert compiled == ["trace_to_share", "trace_evaluation"]
    folder = tmp_path / "runs" / "S"
    rows = table(folder)
    assert ",".join(rows[0]) == "learning_rate,seed,run,status,parameters,tokens,flops,loss,eval/avg_loss"
    assert [row["status"] for row in rows] == ["finished"] * 4 + ["diverged"] * 2
    assert rows[-1]["loss"] == "" and len({row["loss"] for row in rows[:4]}) == 4
    assert "Best: learning_rate=0.01," in capsys.readouterr().out
    assert len(list(tmp_path.rglob("token_cache"))) == 1

    # A run by itself has its schedule and its dropout seed built in, which changes the rounding alone.
    alone = api.train(
        **keys | {"run_name": "alone", "init_weights_seed": 1, "data_shuffle_seed": 1}, eval_holdout_seed=0
    )
    assert dict(kit.metric(folder / rows[3]["run"])) == pytest.approx(dict(kit.metric(alone.folder)), rel=1e-6)
    assert float(rows[3]["loss"]) == pytest.approx(alone.eval_loss, rel=1e-6)
    api.replay(base_output_directory=folder / "learning_rate=0.01", run_name="seed=1", replay_step=3)
    assert "The same devices give the logged losses" in capsys.readouterr().out
    step = kit.job(base_num_decoder_layers=1)
    assert int(rows[3]["tokens"]) == 6 * 8 * 16 and int(rows[3]["parameters"]) == step.model.parameter_count
    assert int(rows[3]["flops"]) == pytest.approx(6e12 * step.step_cost().tflops)

    written = {path: path.stat().st_mtime_ns for path in folder.rglob("metrics.jsonl")}
    grown = api.sweep(**keys | grid | {"sweep": {"learning_rate": ["1e-3", "3e-3", "1e-2"]}})
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert table(folder)[2:] == rows[:4] and [row["learning_rate"] for row in grown[::2]] == [0.001, 0.003, 0.01]
    assert "The best learning_rate, 0.01, lies at the edge" in capsys.readouterr().err
    assert "Loss against learning_rate" in (folder / "report.html").read_text()

    with pytest.raises(Refusal, match="began with adam_b1=0.9, and it is 0.8 now"):
        api.sweep(**keys | grid, adam_b1=0.8)
    page = tmp_path / "page.html"
    assert cli.main(["report", f"report_runs=[{folder}/*=0.0*3]", f"report_path={page}"]) == 0
    assert "<h1>seed=0, seed=1</h1>" in page.read_text()
    assert cli.main(["report", "report_runs=S", f"base_output_directory={folder.parent}", f"report_path={page}"]) == 0
    assert "<h1>8 runs</h1>" in page.read_text() and "learning_rate=0.003/seed=1" in page.read_text()


@pytest.mark.exhaustive
def test_a_sweep_that_is_killed_twice_ends_with_the_unbroken_table(keys, tmp_path):
    keys |= {"sweep": {"learning_rate": [0.003, 0.01]}, "sweep_seeds": 2, "steps": 40, "checkpoint_period": 10}
    for sign in ("learning_rate=0.003/seed=1/checkpoints/10", "learning_rate=0.01/seed=1/trial.json"):
        process = kit.start("sweep", *arguments(keys))
        while not (tmp_path / "runs" / "S" / sign).exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.005)
        process.kill()
        kit.finish(process, exit_code=-9)
    kit.finish(kit.start("sweep", *arguments(keys)))
    kit.finish(kit.start("sweep", *arguments(keys | {"run_name": "unbroken"})))
    assert table(tmp_path / "runs" / "S") == table(tmp_path / "runs" / "unbroken")


@pytest.mark.exhaustive
def test_two_hosts_sweep_together(keys, tmp_path):
    keys |= {"sweep": {"learning_rate": [1e30, 0.003, 0.01]}, "per_device_batch_size": 4}
    for process in kit.start_hosts(2, "sweep", *arguments(keys)):
        kit.finish(process)
    diverged, *rows = table(tmp_path / "runs" / "S")
    alone = api.train(**keys | {"sweep": {}, "run_name": "alone", "per_device_batch_size": 8})
    assert diverged["status"] == "diverged" and float(rows[1]["loss"]) == pytest.approx(alone.eval_loss, rel=1e-4)


@pytest.mark.slow
def test_a_mixture_search_shares_a_tokenizer_and_keeps_to_the_epochs(keys, tmp_path, compiled, capsys):
    (tmp_path / "digits.jsonl").write_text("".join(json.dumps({"text": f"{7**n}"[:30]}) + "\n" for n in range(9, 400)))
    sources = [
        {"name": "words", "files": keys.pop("grain_train_files")},
        {"name": "digits", "files": f"{tmp_path}/digits.jsonl"},
    ]
    del keys["tokenizer_type"]
    keys |= {"data_mixture": sources, "vocab_size": 300, "steps": 12, "sweep_mixtures": 4}
    keys |= {"eval_holdout_fraction": 0, "eval_sets": [{"name": "words", "files": f"{tmp_path}/unseen.jsonl"}]}
    kit.write_corpus(tmp_path / "unseen.jsonl", seed=1)
    with pytest.raises(Refusal, match="would repeat some more than mixture_max_epochs=4 times"):
        api.sweep(**keys, target_tokens=1e9)
    assert not compiled

    api.sweep(**keys, target_tokens=20_000)
    folder = tmp_path / "runs" / "S"
    assert compiled == ["trace_to_share"]
    assert len({path.read_bytes() for path in folder.rglob("tokenizer.model")}) == 1
    printed = capsys.readouterr().out
    # Only the words are evaluated, so they get all that their epochs allow.
    weight = float(re.search(r"words: weight ([\d.]+), 4.00 epochs, as much as", printed)[1])
    proposal = yaml.safe_load((folder / "mixture.yml").read_text())["data_mixture"]
    assert [source["weight"] for source in proposal] == pytest.approx([weight, 1 - weight], abs=2e-3)

    command = shlex.split(re.search("(?m)^  (maxloom train .*)", printed)[1])
    assert cli.main(["inspect_data", *command[2:], "steps=156"]) == 0  # The target's tokens.
    assert cli.main(command[1:]) == 0
    epochs = float(re.search(r"of words, .* in ([\d.]+) epochs", capsys.readouterr().out.split("devices:")[-1])[1])
    assert epochs * 20_000 / (12 * 128) == pytest.approx(4, rel=0.1)


def test_no_shared_program_depends_on_a_free_key():
    free = {"learning_rate": 0.5, "lr_schedule_type": "wsd", "wsd_decay_style": "sqrt", "warmup_steps": 3, "steps": 50}
    free |= {"init_weights_seed": 7, "lr_reference_width": 8, "learning_rate_ramp": [1, 2, 0.5], "data_shuffle_seed": 2}
    assert free.keys() <= sharing.FREE_KEYS

    def program(**keys):
        step = kit.job(opt_type="muon", dropout_rate=0.1, base_num_decoder_layers=1, **keys)
        return re.sub("0x[0-9a-f]+", "", str(step.trace_to_share().jaxpr))

    assert program(**free) == program()


def test_only_free_keys_share():
    with sharing.programs():
        made = [
            sharing.shared(kit.config(**keys), "x", object) for keys in ({}, {"learning_rate": 1}, {"adam_b1": 0.5})
        ]
    assert made[0] is made[1] and made[0] is not made[2]
    assert sharing.shared(kit.config(), "x", object) is not made[0]


def test_variants_get_safe_names_the_same_holdout_and_their_own_keys(keys, tmp_path, monkeypatch):
    monkeypatch.setenv("M_BASE_OUTPUT_DIRECTORY", keys.pop("base_output_directory"))
    variants = [{}, {"learning_rate_final_fraction": 0.5, "opt_type": "muon"}, {"prompt": "../../<b>, x"}]
    found = planned(**keys, sweep=variants, sweep_seeds=2, data_shuffle_seed=5)
    assert [trial.name for trial in found[:3]] == ["base/seed=0", "base/seed=1", f"{found[2].variant}/seed=0"]
    assert found[2].variant == "cosine_learning_rate_final_fraction=0.5+opt_type=muon"
    assert {trial.folder.path.parent.parent.name for trial in found} == {"S"}
    assert [trial.config.data.data_shuffle_seed for trial in found[:2]] == [5, 6]
    assert {trial.config.data.holdout_seed for trial in found} == {5}
    assert [trial.values["opt_type"] for trial in found[::2]] == ["adamw", "muon", "adamw"]
    assert not any(trial.config.experiments.changed() for trial in found)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({}, "Nothing is swept"),
        ({"sweep": "{learning_rat: [1]}"}, "not a key.*learning_rate"),
        ({"sweep": "{learning_rate: []}"}, "no value for learning_rate"),
        ({"sweep": "{learning_rate: [0.01, fast]}"}, "In the trial with learning_rate=fast"),
        ({"sweep": "{learning_rate: [0.01, 1e-2]}"}, "learning_rate=0.01 twice"),
        ({"sweep": "{base_num_kv_heads: [2, 3]}"}, "In the trial with base_num_kv_heads=3"),
        ({"sweep": "{run_name: [a, b]}"}, "all trials of a sweep share"),
        ({"sweep": "{init_weights_seed: [1, 2]}", "sweep_seeds": 2}, "Keep one"),
        ({"sweep": "{learning_rate: [1, 2]}", "sweep_seeds": 501}, "1,002 trials"),
        ({"sweep": "learning_rate"}, "sweep=.*should be"),
        ({"sweep_seeds": 2, "sweep_trial": 2}, "the trials are 0 to 1"),
        ({"sweep_mixtures": 8}, "Name at least two"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_work(keys, tmp_path, capsys, own, message):
    assert cli.main(["sweep", *arguments(keys | own)]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "runs").exists()


def test_train_refuses_a_sweep(keys):
    with pytest.raises(Refusal, match="Use `maxloom sweep`"):
        api.train(**keys, sweep={"learning_rate": [1, 2]})


def test_no_run_begins_in_the_folder_of_a_sweep(keys, tmp_path):
    api.sweep(**keys, sweep={"learning_rate": [0.01]})
    before = sorted((tmp_path / "runs" / "S").iterdir())
    with pytest.raises(Refusal, match="holds a sweep"):
        api.train(**keys)
    larger = {"load_parameters_path": str(tmp_path / "runs" / "S" / "learning_rate=0.01" / "seed=0")}
    with pytest.raises(Refusal, match="holds a sweep"):
        api.grow(base_output_directory=str(tmp_path / "runs"), run_name="S", base_num_decoder_layers=2, **larger)
    assert sorted((tmp_path / "runs" / "S").iterdir()) == before


def test_launch_gives_each_trial_a_jobset(keys, capsys):
    keys |= {
        "base_output_directory": "/data/runs",
        "launch_volumes": ["claim:/data"],
        "compile_topology": "v5e-4",
        "launch_image": "image",
    }
    keys |= {
        "launch_compile": False,
        "sharding_tolerance": 9,
        "sweep": {"learning_rate": [1e-5, 0.1]},
        "sweep_seeds": 2,
    }
    assert cli.main(["launch", *arguments(keys)]) == 0
    manifests = list(yaml.safe_load_all(capsys.readouterr().out))
    assert len({manifest["metadata"]["name"] for manifest in manifests}) == 4
    for index, manifest in enumerate(manifests):
        command = manifest["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]["containers"][0][
            "command"
        ]
        request = pyconfig.Request.parse(command[2:])
        config = pyconfig.load(request)
        trial = trials.plan(request, config, trials.variants_of_sweep(config), {})[config.experiments.sweep_trial]
        assert command[1] == "sweep" and trial.name == f"learning_rate={[1e-5, 0.1][index // 2]}/seed={index % 2}"
