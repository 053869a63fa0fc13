"""One test for each fault that MaxText 0.2.7 was seen to pass over, most of them in silence."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests import kit, mishaps


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.peer
def test_hf_data_goes_on_where_it_was(run):
    pytest.importorskip("datasets")
    keys = {"dataset_type": "hf", "hf_path": "json", "hf_train_files": str(run.corpus), "grain_train_files": ""}
    run.train(run_name="straight", **keys)
    with mishaps.after_step(1, sigterm):
        run.train(143, **keys)
    assert run.train(**keys).metric() == kit.metric(run.folder / "straight")


@pytest.mark.parametrize(
    ("damage", "fault"), [(mishaps.flip, "does not match its checksum"), (mishaps.truncate, "bytes instead of")]
)
def test_a_damaged_checkpoint_is_set_aside_and_its_steps_are_run_again(tmp_path, unbroken, capsys, damage, fault):
    run = unbroken.copy(tmp_path, without=[5])
    damage(mishaps.largest_file(run.checkpoint(4)))
    capsys.readouterr()
    run.train()
    output, errors = capsys.readouterr()
    assert re.fullmatch(f"warning: .*{fault}.*falling back.*\n", errors) and len(errors) < 600
    assert "resuming at step 3" in output
    assert (run.saved(), run.set_aside()) == ([0, 2, 4, 5], ["4-1"])
    assert run.metric() == unbroken.metric()
    kit.assert_close(mishaps.arrays(run.checkpoint(5)), mishaps.arrays(unbroken.checkpoint(5)), 0)


@pytest.mark.parametrize(
    ("keys", "line"),
    [
        ({"add_eos": False}, "add_eos: True -> False"),
        ({"tokenizer_path": "assets/tokenizer.demo", "vocab_size": 4096}, "tokenizer_path: .*tokenizer.demo"),
        ({"rope_max_timescale": 500}, "rope_max_timescale: 10000.0 -> 500.0"),
        ({"mlp_activations": ["gelu", "linear"]}, r"mlp_activations: \['silu', 'linear'\] -> \['gelu', 'linear'\]"),
        ({"per_device_batch_size": 4}, "global_batch_size: 8 -> 4"),
        ({"grain_train_files": __file__}, "grain_train_files: .*test_known_faults.py"),
    ],
)
def test_a_resume_as_another_run_is_refused_with_what_differs(tmp_path, unbroken, capsys, keys, line):
    run = unbroken.copy(tmp_path, without=[5]).train(2, **keys)
    errors = capsys.readouterr().err
    assert re.search(f"^  {line}", errors, re.MULTILINE) and "allow_resume_changes=[" in errors
    assert len(errors.splitlines()) <= 6
    for name in ("config.yml", "metrics.jsonl"):
        assert (run.path / name).read_text() == (unbroken.path / name).read_text()


def test_a_tokenizer_larger_than_the_vocabulary_is_refused(run, capsys):
    run.train(2, tokenizer_path="assets/tokenizer.demo")
    assert re.search(r"4096 .*vocab_size=264", capsys.readouterr().err)


def test_nan_is_never_saved_and_ten_in_a_row_end_the_run(run, capsys):
    with mishaps.with_nan_at(range(3, 99)):
        run.train(1, steps=40, max_num_checkpoints_to_keep=1)
    errors = capsys.readouterr().err
    assert errors.count("is not finite") == 10
    assert "steps 3 to 12 were all not finite" in errors and "resumes from checkpoint 2" in errors
    assert (run.saved(), run.set_aside()) == ([2], ["12-diverged-1"])
    good = mishaps.arrays(run.checkpoint(2))
    last = mishaps.arrays(run.checkpoint("set_aside/12-diverged-1"))
    assert (good.pop("step"), last.pop("step")) == (3, 13)
    kit.assert_close(last, good, 0)
    assert all(np.isfinite(array).all() for array in good.values())
    assert (
        np.isfinite([loss for _, loss in run.train(steps=40, checkpoint_period=100).metric()]).tolist() == [True] * 40
    )


def test_a_malformed_record_is_named_and_what_came_before_is_saved(run, capsys):
    corpus = run.folder / "corpus.jsonl"
    kit.write_corpus(corpus, documents=3000)
    corpus.write_text(corpus.read_text() + '{"text": broken\n')
    streamed = {"token_cache": False, "enable_data_shuffling": False, "data_streams": 1, "per_device_batch_size": 256}
    run.train(1, grain_train_files=str(corpus), steps=40, checkpoint_period=100, **streamed)
    assert re.search(r"corpus.jsonl.*line 3001", capsys.readouterr().err)
    assert run.saved() == [0, run.metric()[-1][0]] and run.saved()[-1] > 0


def test_a_wrong_column_is_named(run, capsys):
    run.train(2, train_data_columns=["body"])
    assert re.search(r"corpus.jsonl.*body", capsys.readouterr().err)


def test_one_epoch_of_long_documents_loses_no_token_and_ends_saved(run):
    texts = [letter * 5 * 16 for letter in "abc"]
    (run.folder / "long.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    weights = run.train(grain_train_files=str(run.folder / "long.jsonl"), num_epoch=1).metric("learning/total_weights")
    assert sum(weight for _, weight in weights) == sum(len(text) + 1 for text in texts)
    assert run.saved()[-1] == weights[-1][0] < 5


def test_a_second_process_is_refused_and_a_dead_one_blocks_nothing(run, capsys):
    holding = (
        "import sys; from etils import epath; from MaxText.store import lock\n"
        "with lock.hold(epath.Path(sys.argv[1]), print): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", holding, run.path], cwd=kit.ROOT, **pipes) as first:
        first.stdout.readline()
        run.train(2)
        first.kill()
    assert f"in use by process {first.pid}" in capsys.readouterr().err
    with mishaps.after_step(1, lambda: run.train(2)):
        run.train()
    assert f"in use by process {os.getpid()}" in capsys.readouterr().err
    assert len(run.metric()) == 6


@pytest.mark.smoke
@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_saves_every_step_that_has_run(run, unbroken, number, exit_code):
    handler = signal.getsignal(number)
    with mishaps.after_step(2, lambda: os.kill(os.getpid(), number)):
        run.train(exit_code, checkpoint_period=100)
    assert run.saved() == [0, 3] and run.metric() == unbroken.metric()[:4]
    assert signal.getsignal(number) == handler
    assert run.train().metric() == unbroken.metric()


def test_a_misspelt_key_and_a_mesh_that_does_not_divide_get_short_messages(run, capsys):
    run.train(2, learning_rat=1).train(2, devices=8, ici_tensor_parallelism=3)
    errors = capsys.readouterr().err
    assert re.search(r"Did you mean learning_rate.*ici_tensor_parallelism=3", errors, re.DOTALL) and "8" in errors
    assert len(errors) < 600
