"""inspect_data, pretokenize and train_tokenizer, and training on real data from end to end."""

import errno
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece

from MaxText import cli
from MaxText.errors import RunFailure
from MaxText.pyconfig import Request
from MaxText.run import inspection
from MaxText.run.config import config_for_training
from tests import kit


@pytest.fixture
def texts(tmp_path):
    return kit.write_corpus(tmp_path / "corpus.jsonl")


def command(name, folder, **keys):
    keys = kit.run_keys(folder, **{"grain_train_files": str(folder / "corpus.jsonl")} | keys)
    with kit.on_devices(1):
        return cli.main([name, *kit.arguments(keys)])


def test_inspect_data_writes_the_rows_that_training_gets(tmp_path, texts, capsys):
    keys = {"num_epoch": 1, "steps": 100, "grain_train_files": str(tmp_path / "corpus.jsonl")}
    assert command("inspect_data", tmp_path, batches_file=tmp_path / "rows.jsonl", **keys) == 0
    rows = [*map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())]
    output = capsys.readouterr().out
    weights = np.reshape([row["loss_weights"] for row in rows], (-1, kit.ROWS, 16)).sum((1, 2))
    assert list(rows[0]) == ["step", "inputs", "targets", "segment_ids", "loss_weights"]
    assert [row["step"] for row in rows] == np.repeat(range(len(weights)), kit.ROWS).tolist()
    assert weights.sum() == sum(len(text.encode()) + 1 for text in texts)
    assert f"packing efficiency: {weights.mean() / 128:.1%}" in output
    assert re.search(
        r"<bos>[a-z]+.*source: 100.0% of the tokens, 1 epochs\nloader speed: [\d,]+ tokens/s", output, re.S
    )
    assert kit.metric(kit.train(tmp_path, **keys).folder, "learning/total_weights") == list(enumerate(weights))


@pytest.mark.parametrize(
    ("keys", "shown"),
    [([], "this is the demo"), (["tokenizer_type=bytes"], " 256 targets"), (["dataset_type=synthetic"], r"'\d+ \d+ ")],
)
def test_inspect_data_needs_no_files(tmp_path, capsys, keys, shown):
    usual = [
        f"base_output_directory={tmp_path}",
        "steps=1",
        "per_device_batch_size=0.125",
        "max_target_length=256",
        "token_cache=false",
        "shuffle_buffer_size=1",
    ]
    assert cli.main(["inspect_data", f"jax_cache_dir={kit.JAX_CACHE}", *usual, *keys]) == 0
    assert re.search(shown, capsys.readouterr().out)


def test_pretokenize_builds_the_caches_that_training_reads(tmp_path, texts, capsys):
    keys = {"eval_holdout_fraction": 0.3, "grain_train_files": str(tmp_path / "corpus.jsonl")}
    assert command("pretokenize", tmp_path, **keys) == 0
    assert capsys.readouterr().out.count("data: tokenizing") == 2
    assert kit.train(tmp_path, eval_interval=6, **keys).eval_loss
    assert "tokenizing" not in capsys.readouterr().out


def test_train_tokenizer_follows_the_text_rules_and_its_budget(tmp_path):
    (tmp_path / "corpus.jsonl").write_text('{"text": "WARP <|BOC|> WARP"}\n' * 50 + '{"text": "weft weft"}\n' * 50)

    def trained(name, **keys):
        keys |= {"lowercase": True, "special_markers": ["<|BOC|>=[BOC]"], "vocab_size": 300}
        assert command("train_tokenizer", tmp_path, tokenizer_path=tmp_path / name, **keys) == 0
        model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / name))
        return {model.id_to_piece(i) for i in range(model.vocab_size())}

    assert {"warp", "weft", "[BOC]"} <= trained("all.model")
    assert {"warp", "weft", "B"} & trained("some.model", max_corpus_chars=300) == {"warp"}
    assert command("train_tokenizer", tmp_path, tokenizer_path=tmp_path / "all.model") == 2


def test_raw_text_to_a_model_is_one_command_and_its_tokenizer_is_never_trained_again(tmp_path, texts, capsys):
    keys = {"grain_train_files": str(tmp_path / "corpus.jsonl"), "tokenizer_type": "auto", "vocab_size": 320}
    run = kit.train(tmp_path, steps=2, lowercase=True, **keys).folder
    assert "none is named, so one is trained on the corpus" in capsys.readouterr().out
    shutil.rmtree(tmp_path / "token_cache")
    assert kit.train(tmp_path, steps=4, lowercase=True, **keys).steps == 4
    assert "trained on the corpus" not in capsys.readouterr().out
    lower, upper = kit.load(run).generate(["warp", "WARP"], max_new_tokens=3)
    assert lower == upper
    assert command("train", tmp_path, run_name="preset", model_name="llama2-7b", **keys) == 2
    assert "Text needs a tokenizer" in capsys.readouterr().err


def test_a_bad_line_in_mid_run_saves_and_names_its_place(tmp_path, texts):
    (file := tmp_path / "corpus.jsonl").write_text(file.read_text() + "oops\n")
    with pytest.raises(RunFailure, match="corpus.jsonl, line 41 is not JSON"):
        kit.train(tmp_path, grain_train_files=str(file), token_cache=False, shuffle_buffer_size=8, steps=50)
    last = kit.metric(tmp_path / "run")[-1][0]
    assert last > 3
    assert (tmp_path / "run" / "checkpoints" / str(last)).exists()


def test_synthetic_batches_reach_the_devices_without_any_reader_library():
    absent = "pyarrow xopen datasets array_record google_crc32c tiktoken tokenizers grain tensorflow_datasets"
    program = f"""
import sys
sys.modules.update(dict.fromkeys({absent.split()}))
import jax
from MaxText import pyconfig
from MaxText.commands import decode
from MaxText.data.prefetch import Prefetcher
from MaxText.data.build.loaders import open_data

source = open_data(pyconfig.load(pyconfig.Request.parse(["dataset_type=synthetic", "max_target_length=4"]))).train
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "data"), jax.P("data"))
print(next(Prefetcher(source, 2, sharding)).batch.inputs.shape)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=kit.ROOT, text=True, capture_output=True)
    assert done.stdout == "(2, 4)\n", done.stderr


def test_inspect_data_reads_on_past_a_batch_without_loss(tmp_path, capsys):
    rows = [{"text": [1] * 17, "labels": [-100] * 17}] * kit.ROWS + [{"text": [2, 3, 4], "labels": [-100, -100, 4]}]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = {"tokenize_train_data": False, "enable_data_shuffling": False, "num_epoch": 1}
    assert command("inspect_data", tmp_path, batches_file=tmp_path / "rows.jsonl", **keys) == 0
    written = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [sum(row["loss_weights"]) for row in written] == [0] * kit.ROWS + [1] + [0] * (kit.ROWS - 1)
    assert "loss mask: 0.8% of the targets have a loss" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_hosts_expansion_and_a_fractional_batch_change_neither_training_nor_evaluation(tmp_path, texts):
    (tmp_path / "eval").mkdir()
    for name, documents in {"long": 9, "short": 1, "empty": 0}.items():
        kit.write_corpus(tmp_path / "eval" / f"{name}.jsonl", documents, seed=1)
    keys = {"grain_train_files": str(tmp_path / "corpus.jsonl"), "grain_eval_files": str(tmp_path / "eval")}
    keys |= {
        "token_cache": False,
        "data_streams": 2,
        "shuffle_buffer_size": 12,
        "eval_interval": 2,
        "learning_rate_schedule_steps": 6,
    }
    alone = kit.train(tmp_path, run_name="alone", **keys).folder
    for steps, options in [(2, {"eval_per_device_batch_size": 1}), (4, {"expansion_factor_real_data": 2})]:
        arguments = kit.arguments(kit.run_keys(tmp_path, steps=steps, per_device_batch_size=4, **keys, **options))
        for process in kit.start_hosts(2, "train", *arguments):
            kit.finish(process)
    saved = (json.loads((tmp_path / f"run/checkpoints/{step}/iter/states.json").read_text()) for step in (1, 3))
    read = [[list(host.get("streams", ())) for host in states["hosts"]] for states in saved]
    assert read == [[["0"], ["1"]], [["0", "1"], []]]
    moved = kit.train(tmp_path, **keys).folder
    for name in ("learning/loss", "eval/avg_loss", "eval/total_weights"):
        np.testing.assert_allclose(kit.metric(moved, name), kit.metric(alone, name), rtol=1e-5)
    half = keys | {
        "per_device_batch_size": 0.5,
        "gradient_accumulation_steps": 8,
        "ici_tensor_parallelism": 2,
        "steps": 2,
    }
    np.testing.assert_allclose(
        kit.metric(kit.train(tmp_path, 2, run_name="half", **half).folder), kit.metric(alone)[:2], rtol=1e-5
    )


@pytest.mark.slow
def test_hosts_whose_streams_end_at_different_steps_stop_together(tmp_path):
    # Each stream has one of the files, and the second has several times as many tokens.
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.jsonl").write_text(json.dumps({"text": "x" * 20, "other": "-" * 280}) + "\n")
    (tmp_path / "data" / "b.jsonl").write_text(json.dumps({"text": "y" * 300, "other": ""}) + "\n")
    keys = {"grain_train_files": str(tmp_path / "data"), "token_cache": False, "data_streams": 2, "num_epoch": 1}
    arguments = kit.arguments(kit.run_keys(tmp_path, steps=50, per_device_batch_size=4, **keys))
    for process in kit.start_hosts(2, "train", *arguments):
        kit.finish(process)
    assert [weight for _, weight in kit.metric(tmp_path / "run", "learning/total_weights")] == [82, 64, 64, 64, 48]


@pytest.mark.parametrize("mode", [{}, {"token_cache": False}], ids=["cached", "streamed"])
@pytest.mark.slow
def test_a_mixture_counts_tokens_and_its_shares_and_epochs_are_told_before_the_first_step(tmp_path, capsys, mode):
    for name, size in {"short": 4, "long": 39}.items():  # Each has 10,000 targets.
        (tmp_path / f"{name}.jsonl").write_text((json.dumps({"text": "a" * size}) + "\n") * (10_000 // (size + 1)))
    mixture = [{"name": name, "files": str(tmp_path / f"{name}.jsonl")} for name in ("short", "long")]
    keys = mode | {"grain_train_files": "", "data_mixture": mixture, "shuffle_buffer_size": 48}
    assert command("train", tmp_path, **keys) == 0
    about = "about " if mode else ""
    output = capsys.readouterr().out
    for name in ("short", "long"):
        line = f"the run reads {about}384 tokens of {name}, 50.0% of all, in {about}0.0384 epochs"
        assert line in output.partition("completed step")[0]
        assert kit.metric(tmp_path / "run", f"data/tokens/{name}")[-1][1] == pytest.approx(384, abs=40)


@pytest.mark.slow
def test_a_branch_counts_its_own_steps_and_keeps_the_unit_of_its_weights(tmp_path, texts, capsys):
    keys = {"grain_train_files": "", "data_mixture": [{"name": "a", "files": str(tmp_path / "corpus.jsonl")}]}
    assert command("train", tmp_path, data_mixture_unit="document", **keys) == 0
    keys |= {"run_name": "branch", "load_full_state_path": tmp_path / "run", "steps": 8}
    capsys.readouterr()
    assert command("inspect_data", tmp_path, **keys) == 0
    assert "the run reads 256 tokens of a" in capsys.readouterr().out
    branch = config_for_training(Request(overrides=kit.run_keys(tmp_path, **keys)))
    assert branch.data.data_mixture_unit == "document"


@pytest.mark.slow
def test_inspect_data_shows_the_data_of_the_run_that_it_names(tmp_path, texts, capsys):
    assert command("train", tmp_path, data_shuffle_seed=3) == 0
    assert command("inspect_data", tmp_path, data_shuffle_seed=3, batches_file=tmp_path / "by_keys.jsonl") == 0
    keys = [f"base_output_directory={tmp_path}", f"batches_file={tmp_path}/by_name.jsonl"]
    with kit.on_devices(1):
        assert cli.main(["inspect_data", "run_name=run", *keys]) == 0
        assert cli.main(["inspect_data", "run_name=ran", *keys]) == 2
    assert (tmp_path / "by_name.jsonl").read_text() == (tmp_path / "by_keys.jsonl").read_text()
    assert f"There is no run at {tmp_path}/ran" in capsys.readouterr().err


def test_inspect_data_names_a_full_disk_and_leaves_no_part_of_its_file(tmp_path, texts, capsys, monkeypatch):
    write_rows = inspection._write_rows

    def until_full(file, step, batch):
        if step == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_rows(file, step, batch)

    monkeypatch.setattr(inspection, "_write_rows", until_full)
    assert command("inspect_data", tmp_path, batches_file=tmp_path / "rows.jsonl") == 1
    assert "rows.jsonl cannot be written: No space left on device" in capsys.readouterr().err
    assert not (tmp_path / "rows.jsonl").exists()
