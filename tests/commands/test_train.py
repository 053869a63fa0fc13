"""The `train` command, from its arguments to the files that it leaves."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from MaxText import cli
from tests import kit, mishaps

STEP_LINE = (
    r"completed step: \d+, seconds: \d+\.\d{3}, TFLOP/s/device: \d+\.\d{3}, "
    r"Tokens/s/device: \d+\.\d{3}, total_weights: \d+, loss: \d+\.\d{3}, "
    r"learning_rate: (\S+), grad_norm: (\d+\.\d{3})\n"
)


@pytest.fixture
def corpus(tmp_path):
    kit.write_corpus(tmp_path / "corpus.jsonl")
    return str(tmp_path / "corpus.jsonl")


@pytest.mark.smoke
def test_a_run_leaves_its_outputs_and_knows_when_it_is_finished(tmp_path, corpus, capsys):
    keys = {"grain_train_files": corpus, "grain_eval_files": corpus, "eval_interval": 4, "checkpoint_period": 4}
    result = kit.train(tmp_path, enable_tensorboard=True, metrics_file=str(tmp_path / "copy.jsonl"), **keys)
    run = tmp_path / "run"
    output = capsys.readouterr().out
    rates, norms = np.array(re.findall(STEP_LINE, output), float).T
    assert len(rates) == result.steps == 6
    np.testing.assert_allclose(rates, np.array(kit.metric(run, "learning/current_learning_rate"))[:, 1], rtol=5e-3)
    np.testing.assert_allclose(norms, np.array(kit.metric(run, "learning/raw_grad_norm"))[:, 1], atol=1e-3)
    assert "number parameters: 0.032 million" in output
    assert (
        "keys: run_name=run " in output
        and max(map(len, output.partition("devices:")[0].split("keys:")[1].splitlines())) <= 120
    )
    assert sorted(path.name for path in (run / "checkpoints").iterdir() if path.name.isdigit()) == ["0", "3", "4", "5"]
    assert [step for step, _ in kit.metric(run, "eval/avg_loss")] == [3, 5]
    assert kit.metric(run)[-1][1] == result.loss < kit.metric(run)[0][1]
    assert (tmp_path / "copy.jsonl").read_text() == (run / "metrics.jsonl").read_text()
    assert b"learning/loss" in next((run / "tensorboard" / "run").iterdir()).read_bytes()
    assert not kit.metric(run, "perf/mfu")

    shutil.move(run, tmp_path / "moved")
    assert kit.train(tmp_path, run_name="moved", **keys).eval_loss == result.eval_loss
    assert "already finished" in capsys.readouterr().out
    assert len(kit.load(tmp_path / "moved").generate(["warp", "weft loom"], max_new_tokens=4)) == 2


@pytest.mark.slow
def test_the_step_line_has_the_mfu_where_the_peak_is_known(tmp_path, capsys):
    with mock.patch("MaxText.training.job.peak_tflops", return_value=1e-3):
        result = kit.train(tmp_path)
    shown = re.findall(r", MFU: ([\d.]+)%\n", capsys.readouterr().out)
    speeds = np.array(kit.metric(result.folder, "perf/per_device_tflops_per_sec"))[:, 1]
    np.testing.assert_allclose(np.array(shown, float), 100 * speeds / 1e-3, atol=0.051)


@pytest.mark.parametrize(("path", "start"), [(os.path.dirname(sys.executable), "maxloom decode"), ("", "-m MaxText")])
@pytest.mark.slow
def test_the_last_line_samples_by_the_installed_command(tmp_path, corpus, capsys, monkeypatch, path, start):
    monkeypatch.setenv("PATH", path)
    mishaps.Run(tmp_path, corpus).train()
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert start in last_line and "decode run_name=run" in last_line and ".py" not in last_line


def test_evaluation_is_the_mean_over_every_token_for_any_batch_size(tmp_path):
    texts = kit.write_corpus(tmp_path / "corpus.jsonl")
    files = dict.fromkeys(("grain_train_files", "grain_eval_files"), str(tmp_path / "corpus.jsonl"))
    losses = [
        kit.train(tmp_path / str(rows), eval_interval=6, eval_per_device_batch_size=rows, **files).eval_loss
        for rows in (8, 200)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert kit.metric(tmp_path / "8" / "run", "eval/total_weights") == [
        (5, sum(len(text.encode()) + 1 for text in texts))
    ]


def test_the_target_loss_stops_the_run_for_good(tmp_path, corpus):
    keys = {
        "grain_train_files": corpus,
        "grain_eval_files": corpus,
        "eval_interval": 2,
        "target_eval_loss": 9,
        "eval_steps": 1,
    }
    assert [kit.train(tmp_path, **keys).steps for _ in range(2)] == [2, 2]
    assert kit.metric(tmp_path / "run", "eval/total_weights") == [(1, 8 * 16)]


def test_weights_or_the_whole_state_start_a_new_run(tmp_path):
    first = kit.train(
        tmp_path, checkpoint_period=2, checkpoint_storage_use_ocdbt=False, checkpoint_storage_use_zarr3=False
    )
    items = tmp_path / "run" / "checkpoints" / "2" / "items"
    losses = kit.metric(first.folder)
    assert list(items.rglob(".zarray"))
    assert kit.metric(kit.train(tmp_path, run_name="state", load_full_state_path=str(items)).folder) == losses[3:]
    assert kit.metric(kit.train(tmp_path, run_name="weights", load_parameters_path=str(items)).folder)[0] == (
        0,
        losses[3][1],
    )


def test_a_token_budget_and_a_global_batch_set_steps_and_accumulation():
    job = kit.job(global_batch_size=24, max_train_tokens=1000)
    assert (job.plan.accumulation, job.steps) == (3, 2)


def test_one_batch_can_be_reused(tmp_path, corpus):
    result = kit.train(tmp_path, grain_train_files=corpus, reuse_example_batch=1, learning_rate=0)
    assert len({loss for _, loss in kit.metric(result.folder)}) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stps": 1}, "Did you mean steps"),
        ({"steps": "x"}, "steps='x'"),
        ({"ici_tensor_parallelism": 3}, "ici_tensor_parallelism=3"),
        ({"grain_train_files": "absent/*.txt"}, r"absent/\*.txt"),
        ({"grain_train_files": __file__, "tokenizer_path": "assets/tokenizer.demo"}, "4096 tokens, but vocab_size=264"),
        ({"grain_train_files": __file__, "tokenizer_path": "assets/tokenizer.llama2"}, "not ours to ship"),
        ({"hardware": "tpu"}, "no such device"),
        ({"run_name": ""}, "run_name is empty"),
        ({"load_parameters_path": "absent"}, "absent"),
    ],
)
def test_bad_input_exits_2_with_a_few_lines(tmp_path, capsys, keys, message):
    assert cli.main(["train", *kit.arguments(kit.run_keys(tmp_path, **keys))]) == 2
    error = capsys.readouterr().err
    assert re.search(message, error)
    assert len(error.splitlines()) <= 4


@pytest.mark.slow
@pytest.mark.smoke
def test_the_demo_learns_and_its_decode_command_works(tmp_path):
    def shell(command):
        flags = {"XLA_FLAGS": "", "M_JAX_CACHE_DIR": kit.JAX_CACHE}
        return subprocess.run(
            command, cwd=tmp_path, env=os.environ | flags, text=True, capture_output=True, check=True
        ).stdout

    output = shell([sys.executable, kit.ROOT / "MaxText" / "train.py", "configs/base.yml", "run_name=demo", "steps=40"])
    losses = [loss for _, loss in kit.metric(tmp_path / "runs" / "demo")]
    assert "this is the demo" in output
    assert losses[0] - losses[-1] > 2
    assert "Input `class Reader:` -> `" in shell(shlex.split(output.splitlines()[-1]))


def test_maxtexts_own_base_yml_trains(tmp_path, reference_data):
    keys = kit.run_keys(tmp_path, hardware="cpu", steps=2, per_device_batch_size=1)
    assert cli.main(["train", str(reference_data / "reference" / "maxtext_base.yml"), *kit.arguments(keys)]) == 0
    assert np.isfinite([loss for _, loss in kit.metric(tmp_path / "run")]).tolist() == [True, True]
