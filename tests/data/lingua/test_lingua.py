import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from MaxText import tokenizer
from MaxText.data.build import lingua
from MaxText.data.lingua import state as lingua_state
from MaxText.errors import Refusal
from MaxText.training.job import rows_are_packed
from tests import kit
from tests.data import samples
from tests.data.samples import through_a_checkpoint
from tests.tokenizer import members


@pytest.fixture
def run(tmp_path, reference_data):
    folder = shutil.copytree(reference_data / "data" / "lingua_run", tmp_path / "lingua", copy_function=shutil.copyfile)
    return {"load_lingua_state_path": str(folder / "0000000021"), "lingua_data_root": str(folder / "data")}


@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_a_run_continues_with_linguas_own_next_batches(tmp_path, run, hosts, capsys):
    expected = np.load(tmp_path / "lingua" / "next_batches.npz")
    data = samples.data(tmp_path, **run)
    steps = samples.take(data.train, 30, hosts=hosts)
    np.testing.assert_array_equal([batch.inputs for batch, _, _ in steps], expected["inputs"])
    np.testing.assert_array_equal([batch.targets for batch, _, _ in steps], expected["targets"])
    assert all((batch.segment_ids == 1).all() and batch.loss_weights.all() for batch, _, _ in steps)
    assert (data.first_step, rows_are_packed(samples.config(tmp_path, **run))) == (21, False)
    assert samples.config(tmp_path, **run).optimizer.learning_rate == 0.001 and "peaks" not in capsys.readouterr().err
    for step, (_, states, _) in enumerate(steps[:-1]):
        states = through_a_checkpoint(tmp_path, states) if step == 10 else states
        np.testing.assert_array_equal(
            samples.take(data.train, 1, states=states, hosts=2)[0][0].targets, expected["targets"][step + 1]
        )


def test_the_batch_and_the_learning_rate_follow_the_state(tmp_path, run, capsys):
    config = samples.config(tmp_path, **run)
    assert lingua.fit_batch(config, 8).batch.per_device_batch_size == 0.5
    expected = np.load(tmp_path / "lingua" / "next_batches.npz")["inputs"]
    source = samples.data(tmp_path, learning_rate=1e-3, **run).train
    assert "peaks" not in capsys.readouterr().err
    assert sorted(samples.take(source, 1, rows=8)[0][0].inputs.tolist()) == sorted(expected[:2].reshape(8, -1).tolist())
    with pytest.raises(Refusal, match="2 ranks of 2 rows, but a step here has 6"):
        samples.take(source, 1, rows=6)


@pytest.mark.parametrize(
    ("file", "edit", "keys", "message"),
    [
        ("0000000021/train_state_00001.json", None, {}, "had 2 ranks, but .* lacks train_state_00001.json"),
        ("0000000021/train_state_00000.json", None, {}, "lacks train_state_00000.json"),
        ("0000000021/train_state_00001.json", ('"n_views": 2', '"n_views": 3'), {}, "00001.json has n_views=3"),
        ("0000000021/train_state_00001.json", ('"step": 21', '"step": 22'), {}, "differ in their step"),
        ("0000000021/train_state_00001.json", ("seq_idx", "other"), {}, "no field 'seq_idx'"),
        ("data/greek/greek.chunk.00.jsonl", None, {}, "greek.chunk.00.jsonl, which is missing"),
        ("data/greek/greek.chunk.00.jsonl", ("greek-0", "changed-0"), {}, "where no line ends"),
        (None, None, {"max_target_length": 16}, "the lingua run had 32"),
        (None, None, {"num_epoch": 1}, "num_epoch cannot be changed"),
    ],
)
def test_what_would_not_continue_exactly_is_refused_by_name(tmp_path, run, file, edit, keys, message):
    if file and edit:
        (path := tmp_path / "lingua" / file).write_text(path.read_text().replace(*edit))
    elif file:
        (tmp_path / "lingua" / file).parent.chmod(0o755)
        (tmp_path / "lingua" / file).unlink()
    with pytest.raises(Refusal, match=message):
        samples.data(tmp_path, **run, **keys)


def test_the_real_state_parses_and_tells_its_missing_ranks(tmp_path, reference_data):
    path = shutil.copy(reference_data / "reference" / "lingua_train_state.json", tmp_path / "train_state_00000.json")
    state = lingua_state.parse(str(path))
    keys = lingua.implied_keys(state)
    assert (state.step, len(state.weights), state.served_batches, state.origin["skip"]) == (100000, 21, 256, 7152)
    assert (len(keys["superset_tokenizers"]), keys["vocab_size"], keys["max_target_length"]) == (21, 245153, 4096)
    with pytest.raises(Refusal, match="had 8 ranks, but .* lacks train_state_00001.json, .*00007.json"):
        lingua_state.load(str(tmp_path))


@pytest.fixture
def miniature(tmp_path, reference_data):
    """The real state's 8 ranks, 21 sources and 21 tokenizers, on small files. Each member knows one whole word."""
    state = json.loads((reference_data / "reference" / "lingua_train_state.json").read_text())
    loader = state["data_loader_state"]
    home = tmp_path / "supertokenizer-16k_v2"
    own = loader["it_state"]["it_state"]
    routes = own["routing"]["source_to_tokenizer"]
    words = {source: source[:3].replace("_", "x") for source in routes}
    paths = [members.write_byte_level(home / path, [words[source]]) for source, path in routes.items()]
    union = tokenizer.load(samples.config(tmp_path, superset_tokenizers=paths).tokenizer)
    (home / "super_vocab.json").write_bytes(union.files()["super_vocab.json"])
    for index, name in enumerate(routes.values()):
        (folder := home / name / "16k_v2").mkdir()
        (folder / f"{name.replace('/', '--')}_super_mapping.json").write_bytes(
            union.files()[f"member-{index}.super_mapping.json"]
        )
    for source, reader in own["it_state"]["source_to_state"].items():
        (path := Path(reader["file_path"].replace("/corpus", str(tmp_path / "corpus")))).parent.mkdir(parents=True)
        path.write_text("".join(json.dumps({"text": f"{words[source]}:{line}"}) + "\n" for line in range(24)))
    own["n_words"] = union.vocab_size
    state["step"] = 100
    loader.update(batch_size=1, prefetch_size=4, seq_idx=1)
    loader["it_state"].update(output_seq_len=16, start_token=2)
    for rank in range(8):
        own["it_state"]["rng_state"] = np.random.default_rng((42, rank, 8)).bit_generator.state
        for reader in own["it_state"]["source_to_state"].values():
            reader.update(position=0, block_size=8, offset=rank)
        (tmp_path / f"train_state_{rank:05d}.json").write_text(json.dumps(state))
    keys = {"load_lingua_state_path": str(tmp_path), "lingua_data_root": str(tmp_path / "corpus")}
    return keys | {"tokenizer_path": str(home), "vocab_size": 320}, words


def test_a_miniature_of_the_real_run_routes_each_source_to_its_member(tmp_path, miniature):
    keys, words = miniature
    data = samples.data(tmp_path, **keys)
    steps = samples.take(data.train, 60, rows=8, hosts=2)
    inputs, targets = (np.concatenate([getattr(step[0], name) for step in steps]) for name in ("inputs", "targets"))
    firsts = [data.tokenizer.decode([token]) for token in targets[inputs == data.tokenizer.bos_id]]
    assert set(firsts) == set(words.values())
    assert firsts.count("fwx") / len(firsts) == pytest.approx(0.4, abs=0.04)
    for step in range(0, 58, 7):
        np.testing.assert_array_equal(
            samples.take(data.train, 1, rows=8, hosts=4, states=steps[step][1])[0][0], steps[step + 1][0]
        )


def test_the_miniature_trains_and_resumes_exactly(tmp_path, miniature):
    keys = miniature[0] | {
        "learning_rate_schedule_steps": 200,
        "warmup_steps": 0,
        "cosine_learning_rate_final_fraction": 0,
    }
    straight = kit.train(tmp_path, run_name="straight", steps=108, **keys)
    for steps in (102, 105, 108):
        broken = kit.train(tmp_path, steps=steps, **keys)
    assert kit.metric(broken.folder) == kit.metric(straight.folder)
    assert kit.metric(broken.folder, "data/tokens/fw_edu") == kit.metric(straight.folder, "data/tokens/fw_edu")
    assert kit.metric(broken.folder, "learning/current_learning_rate")[0] == (100, pytest.approx(0.005))
