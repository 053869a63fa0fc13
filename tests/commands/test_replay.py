"""`replay` computes a past step again, finds its documents, and tells corruption from rounding."""

import csv
import json
import random
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

from MaxText import api, cli, tokenizer
from MaxText.data.batch import HostShard
from MaxText.data.build.loaders import open_data
from MaxText.data.origins import parts_of
from MaxText.data.preview import Readable
from MaxText.training.loop import Loop
from tests import kit, mishaps

PLANTED = "Q#7Z!X@9K$J"


def contents(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def mean_loss(documents):
    return np.average([each["loss"] for each in documents], weights=[each["tokens"] for each in documents])


def replay(run, step, devices=1, **keys):
    with kit.on_devices(devices), mishaps.sharing_programs():
        return api.replay(base_output_directory=str(run.folder), run_name="run", replay_step=step, **keys)


def test_a_step_is_computed_again_and_the_run_is_left_as_it_was(unbroken, tmp_path, capsys):
    before = contents(unbroken.path)
    keys = {"base_output_directory": unbroken.folder, "run_name": "run", "replay_output_file": tmp_path / "step.json"}
    with kit.on_devices(1), mishaps.sharing_programs():
        assert cli.main(["replay", *kit.arguments(keys), "replay_step=4"]) == 0
    assert "computing steps 3 to 4 again" in (output := capsys.readouterr().out) and "bit for bit" in output
    assert contents(unbroken.path) == before

    result = json.loads((tmp_path / "step.json").read_text())
    assert (result["step"], result["loss"]) == (4, result["logged_loss"]) == unbroken.metric()[4]
    documents = result["documents"]
    losses = [document["loss"] for document in documents]
    assert losses == sorted(losses, reverse=True)
    assert mean_loss(documents) == pytest.approx(result["loss"], 1e-5)
    lines = unbroken.corpus.read_text().splitlines()
    for document in documents:
        assert (document["source"], document["file"]) == ("train", str(unbroken.corpus))
        assert document["text"].strip("\ufffd") in f"<bos>{json.loads(lines[document['record'] - 1])['text']}<eos>"
    norms = result["gradient_norms"]
    assert list(norms) == ["token_embedder", "layer_000", "layer_001", "decoder_norm", "logits_dense"]
    assert np.linalg.norm(list(norms.values())) == pytest.approx(unbroken.metric("learning/raw_grad_norm")[4][1], 1e-5)


def test_a_flipped_bit_is_reported_with_the_step_at_which_it_shows(run):
    dispatch = Loop._dispatch

    def flipping(loop, step, loaded):
        if step == 3:
            kernel = loop.state.params["params"]["decoder"]["logits_dense"]["kernel"]
            bits = np.array(kernel).view(np.uint32)
            bits[3, 100] ^= 1 << 22
            flipped = jax.device_put(bits.view(np.float32), kernel.sharding)
            loop.state.params["params"]["decoder"]["logits_dense"]["kernel"] = flipped
        return dispatch(loop, step, loaded)

    with mock.patch.object(Loop, "_dispatch", flipping):
        run.train(checkpoint_period=100)
    shutil.rmtree(run.checkpoint(0))  # So it starts from the first weights.
    with pytest.raises(api.RunFailure, match=r"Step 3 logged learning/loss .* silent data corruption"):
        replay(run, 5)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, "needs replay_step"),
        ({"replay_step": 6}, "last step is 5"),
        ({"replay_step": 10**6}, "has logged is 5"),
        ({"run_name": "absent"}, "no run in"),
    ],
)
def test_a_step_that_is_not_there_is_refused(unbroken, keys, cause):
    with pytest.raises(api.Refusal, match=cause):
        api.replay(**{"base_output_directory": str(unbroken.folder), "run_name": "run"} | keys)


def test_a_run_of_parameters_alone_is_refused(unbroken, tmp_path):
    keys = {"base_output_directory": str(tmp_path), "run_name": "grown"}
    with kit.on_devices(1):
        api.grow(**keys, load_parameters_path=str(unbroken.folder / "run"), base_num_decoder_layers=4)
    with pytest.raises(api.Refusal, match="holds parameters alone"):
        api.replay(**keys, replay_step=0)


def write_numbered(folder):
    """Writes records that spell their own file and number, in three formats."""
    rng = random.Random(0)

    def texts(name):
        return [f"{name}{number}." * rng.randrange(2, 12) for number in range(1, 41)]

    (folder / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts("a")))
    (folder / "b.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts("b")))
    with open(folder / "c.csv", "w", newline="") as file:
        csv.writer(file).writerows([["text"], *([text] for text in texts("c"))])
    return [{"name": "lines", "files": f"{folder}/*.jsonl"}, {"name": "table", "files": f"{folder}/c.csv"}]


@pytest.mark.parametrize(
    ("keys", "damage"),
    [
        ({}, None),
        ({}, mishaps.flip),
        ({}, lambda path: path.unlink()),
        ({"mask_across_documents": False}, None),
        ({"packing": False}, None),
        ({"token_cache": False, "data_streams": 4}, None),
    ],
)
def test_every_part_of_a_batch_is_traced_to_its_record(tmp_path, keys, damage):
    config = kit.config(**kit.run_keys(tmp_path, data_mixture=write_numbered(tmp_path), **keys))
    data = open_data(config)
    for path in tmp_path.glob("token_cache/*/records.bin") if damage else ():
        damage(path)
    batches = data.train.batches(HostShard.whole(kit.ROWS))
    files = set()
    for loaded in (next(batches) for _ in range(12)):
        parts = parts_of(loaded)
        assert sum(len(part.slots) for part in parts) == np.count_nonzero(loaded.batch.segment_ids)
        for source, file, record, row, slots in parts:
            name = file.removeprefix(f"{tmp_path}/")[0]
            text = Readable(data.tokenizer).text(loaded.batch.targets[row, slots].tolist())
            assert text.removeprefix("<bos>").removesuffix("<eos>") in f"{name}{record}." * 12
            files.add((source, name))
    batches.close()
    assert files == {("lines", "a"), ("lines", "b"), ("table", "c")}


def test_a_document_of_a_token_file_is_traced(tmp_path):
    documents = [[number] * (3 + number % 20) + [1] for number in range(2, 100)]
    np.concatenate(documents).astype("<u2").tofile(tmp_path / "ids.bin")
    keys = {"grain_train_files": str(tmp_path / "ids.bin"), "token_file_dtype": "uint16", "token_file_separator": 1}
    batches = open_data(kit.config(base_output_directory=str(tmp_path), per_device_batch_size=8, **keys)).train
    loaded = next(batches.batches(HostShard.whole(kit.ROWS)))
    assert all(loaded.batch.inputs[part.row, part.slots[0]] == part.record + 1 for part in parts_of(loaded))


@pytest.mark.slow
@pytest.mark.parametrize("token_cache", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_a_planted_document_is_found_across_phases_with_dropout_and_on_another_mesh(tmp_path, capsys, token_cache):
    kit.write_corpus(tmp_path / "early.jsonl", documents=300)
    texts = kit.write_corpus(tmp_path / "late.jsonl", documents=30, seed=1)
    texts.insert(17, PLANTED)
    (tmp_path / "late.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    early, late = ({"name": name, "files": str(tmp_path / f"{name}.jsonl")} for name in ("early", "late"))
    later = {"start_step": 30, "data_mixture": [early, late], "max_target_length": 32}
    keys = {"data_mixture": [early], "phases": [later], "token_cache": token_cache, "steps": 40, "dropout_rate": 0.1}
    keys |= {"gradient_accumulation_steps": 2, "per_device_batch_size": 4, "checkpoint_period": 25}
    kit.train(tmp_path, skip_batches=[[27, 28]], **keys)
    with kit.on_devices(1):
        arguments = kit.arguments(kit.run_keys(tmp_path, **keys, batches_file=tmp_path / "rows.jsonl"))
        assert cli.main(["inspect_data", *arguments]) == 0
    ids = set(tokenizer.load_saved(tmp_path / "run/tokenizer").encode([PLANTED])[0].tolist())
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    step = next(row["step"] for row in rows if len(ids & set(row["targets"])) > 5)
    run = mishaps.Run(tmp_path, None)

    for devices, mesh, verdict in ((1, {}, "bit for bit"), (4, {"ici_tensor_parallelism": 2}, "need not equal")):
        result = replay(run, step, devices, **mesh)
        assert verdict in capsys.readouterr().out
        assert result["loss"] == pytest.approx(dict(run.metric())[step], abs=1e-5)
        worst = result["documents"][0]
        assert (worst["source"], worst["file"], worst["record"]) == ("late", late["files"], 18)
        assert worst["text"].removeprefix("<bos>").removesuffix("<eos>") in PLANTED
        assert mean_loss(result["documents"]) == pytest.approx(result["loss"], abs=1e-5)


EXPERTS = {"decoder_block": "deepseek", "num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        (1, {"use_dpo": True, "max_target_length": 64}),
        (1, {"use_sft": True, "enable_lora": True, "max_target_length": 128, "token_cache": False}),
        (2, EXPERTS | {"first_num_dense_layers": 1, "base_num_decoder_layers": 3, "mtp_num_layers": 1}),
        (2, {"ici_pipeline_parallelism": 2, "dropout_rate": 0.1, "dtype": "bfloat16", "opt_type": "muon"}),
        (1, {"dataset_type": "synthetic", "grain_train_files": "", "tokenizer_type": "auto"}),
    ],
)
def test_every_way_of_training_is_replayed_bit_for_bit(tmp_path, capsys, devices, keys):
    records = [{"text": f"warp {index}"} for index in range(40)]
    if "use_dpo" in keys:
        records = [{"prompt": f"{index}?", "chosen": f" warp {index}", "rejected": " weft"} for index in range(40)]
    if "use_sft" in keys:
        records = [{"prompt": f"{index}?", "completion": f"warp {index}"} for index in range(40)]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    run = mishaps.Run(tmp_path, tmp_path / "data.jsonl").train(devices=devices, **keys)
    result = replay(run, 4, devices)
    assert "bit for bit" in capsys.readouterr().out
    norms = result["gradient_norms"]
    assert {f"layer_{index:03d}" for index in range(keys.get("base_num_decoder_layers", 2))} <= norms.keys()
    assert np.linalg.norm(list(norms.values())) == pytest.approx(run.metric("learning/raw_grad_norm")[4][1], 0.01)
    if keys.keys() & {"use_dpo", "use_sft"}:
        assert all(f"{each['record'] - 1}?" in each["text"] for each in result["documents"])
    elif "num_experts" not in keys:
        assert mean_loss(result["documents"]) == pytest.approx(result["loss"], 1e-3)


@pytest.mark.exhaustive
def test_three_hosts_go_on_with_a_streamed_run_of_one_and_replay_it(run):
    """Two sequences on three hosts leave the last one with padding alone."""
    keys = {"token_cache": False, "per_device_batch_size": 2, "learning_rate_schedule_steps": 6}
    straight = mishaps.Run(run.folder / "straight", run.corpus).train(**keys)
    run.train(steps=3, **keys)
    for process in kit.start_hosts(3, "train", *kit.arguments(run.keys(**keys))):
        kit.finish(process)
    np.testing.assert_allclose(run.metric(), straight.metric(), rtol=1e-5)
    arguments = [f"base_output_directory={run.folder}", "run_name=run", "replay_step=5"]
    outputs = [kit.finish(process) for process in kit.start_hosts(3, "replay", *arguments)]
    assert "bit for bit" in outputs[0] and f"{run.corpus}, record" in outputs[0]
    assert replay(run, 5)["loss"] == pytest.approx(run.metric()[5][1], 1e-5)
