"""The audit finds what was planted, and `deduplicate` and `decontaminate` leave just that out."""

import json
import random
import re

import numpy as np
import pytest

from MaxText import api, cli
from MaxText.data.audit import scan, words
from MaxText.data.audit.overlap import EvalText, Overlap
from MaxText.data.audit.words import ngrams, words_of
from MaxText.data.batch import HostShard
from MaxText.data.build.loaders import open_data
from MaxText.data.origins import parts_of
from MaxText.errors import Refusal
from tests import kit, mishaps

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
VOCABULARY = [first + second for first in SYLLABLES for second in SYLLABLES]


def prose(rng, count):
    """Words as frequent as those of a language are, by Zipf's law."""
    return " ".join(VOCABULARY[int(len(VOCABULARY) ** rng.random()) - 1] for _ in range(count))


def edited(rng, text, share):
    own = text.split()
    for index in rng.sample(range(len(own)), max(round(share * len(own)), 1)):
        own[index] = "changed"
    return " ".join(own)


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


class Planted:
    """Two files: clean documents, and then what repeats those or the evaluation data."""

    def __init__(self, folder, clean=400):
        rng = random.Random(0)
        self.clean = [prose(rng, rng.randrange(60, 200)) for _ in range(clean)] + ["tiny", "?!", "...", "la " * 80]
        self.evaluation = [prose(rng, count) for count in (6, 9, 30, 80, 400) * 8]
        self.exact = [*self.clean[:10], self.clean[0], "tiny"]
        self.near = [edited(rng, text, 0.04) for text in self.clean[10:50]] + [self.clean[50].upper() + "!"]
        self.holding = [f"{prose(rng, 50)}\n{text.title()}. {prose(rng, 50)}" for text in self.evaluation[:10]]
        self.holding.append(" ".join(self.evaluation[14].split()[100:160]))
        write(folder / "a.jsonl", self.clean)
        write(folder / "b.jsonl", [*self.exact, *self.near, *self.holding])
        self.keys = kit.run_keys(folder, grain_train_files=f"{folder}/[ab].jsonl", max_target_length=1024)
        self.keys |= {"grain_eval_files": write(folder / "held.jsonl", self.evaluation), "eval_interval": 100}


def audit(keys):
    with kit.on_devices(1):
        return api.audit_data(**keys)


def trained_on(keys):
    """Returns the file and the record of all that one epoch has."""
    batches = open_data(kit.config(**keys | {"num_epoch": 1})).train.batches(HostShard.whole(kit.ROWS))
    found = set()
    while not (loaded := next(batches)).ended:
        found |= {(part.file.rpartition("/")[2], part.record) for part in parts_of(loaded)}
    batches.close()
    return found


def test_words_and_their_runs_are_those_of_a_regular_expression(monkeypatch):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abAB é,\n\u00a0’語7", k=rng.randrange(40))) for _ in range(300)]
    expected = [re.findall("語|[abé7]+", text.lower()) for text in texts]
    words._powers()
    monkeypatch.setattr(words, "_BLOCK", 50)
    found = words_of(texts)
    runs = [tuple(own[start : start + 3]) for own in expected for start in range(max(len(own) - 2, bool(own)))]
    for hashes, items in ((found, [word for own in expected for word in own]), (ngrams(found, 3), runs)):
        pairs = set(zip(hashes.values.tolist(), items, strict=True))
        assert len(pairs) == len(set(items)) == len(set(hashes.values.tolist()))
    assert found.counts.tolist() == list(map(len, expected))
    assert words_of(["e\u0301te\u0301"]).values == words_of(["ÉTÉ"]).values


def test_the_audit_finds_what_was_planted_and_nothing_else(tmp_path, capsys):
    planted = Planted(tmp_path)
    keys = planted.keys | {"audit_output_file": tmp_path / "audit.json", "steps": 100}
    with kit.on_devices(1):
        assert cli.main(["audit_data", *kit.arguments(keys)]) == 0
    result = json.loads((tmp_path / "audit.json").read_text())
    source = result["sources"]["train"]
    texts = [*planted.clean, *planted.exact, *planted.near, *planted.holding]
    assert (source["documents"], source["tokens"]) == (len(texts), sum(len(text) + 2 for text in texts))
    assert source["epochs"] == pytest.approx(100 * kit.ROWS * 1024 / (source["tokens"] - len(texts)), rel=0.01)
    assert (source["exact_duplicates"], source["near_duplicates"], source["repetitive"]) == (12, 41, 1)
    assert source["lengths"]["min"] == 4 and 0.99 < source["bytes_per_token"] < 1
    assert result["contaminated"] == {"eval": 11}
    assert f"near copy: {tmp_path}/b.jsonl, record 13, of {tmp_path}/a.jsonl, record 11" in capsys.readouterr().out
    example = result["evaluation_sets"]["eval"]["examples"][1]
    assert (example["record"], example["in"]["record"], example["in"]["text"]) == (2, 55, planted.holding[1][:160])
    assert not (tmp_path / "run").exists()


def test_each_source_of_a_mixture_and_each_set_is_reported(tmp_path):
    planted = Planted(tmp_path, clean=60)
    keys = planted.keys | {"grain_train_files": "", "grain_eval_files": "", "eval_interval": -1}
    keys["data_mixture"] = [{"name": name, "files": str(tmp_path / f"{name}.jsonl"), "weight": 1} for name in "ab"]
    keys["eval_sets"] = [{"name": "held", "files": str(tmp_path / "held.jsonl")}]
    keys["eval_sets"].append({"name": "clean", "files": write(tmp_path / "c.jsonl", planted.evaluation[20:])})
    result = audit(keys | {"data_mixture_unit": "token"})
    first, second = result["sources"].values()
    assert (first["exact_duplicates"], second["exact_duplicates"], second["in_earlier_sources"]) == (0, 1, 12)
    assert first["epochs"] * first["tokens"] == pytest.approx(second["epochs"] * second["tokens"], rel=0.05)
    assert result["contaminated"] == {"held": 11, "clean": 0}


def test_a_template_that_the_evaluation_texts_share_is_no_overlap():
    rng = random.Random(1)
    template = prose(rng, 100)
    questions = [prose(rng, 20) for _ in range(30)]
    overlap = Overlap({"set": [EvalText(f"{template} {question}", "", 0) for question in questions]})
    training = words_of([f"{template} {prose(rng, 20)}", questions[7], ""])
    documents, texts = overlap.found_in(training, ngrams(training, 5))
    assert (documents.tolist(), texts.tolist()) == ([1], [7])


@pytest.mark.parametrize("token_cache", [True, False])
def test_training_leaves_out_just_what_the_keys_ask_for(tmp_path, capsys, token_cache):
    keys = (
        Planted(tmp_path, clean=60).keys | {"token_cache": token_cache} | ({} if token_cache else {"data_streams": 4})
    )
    clean = {("a.jsonl", record) for record in range(1, 65)}
    near, holding = ({("b.jsonl", record) for record in records} for records in (range(13, 54), range(54, 65)))
    assert trained_on(keys | {"deduplicate": "exact"}) == clean | near | holding
    assert trained_on(keys | {"deduplicate": "near", "decontaminate": True}) == clean
    assert "of 128 records in grain_train_files, deduplicate leaves out 53 and decontaminate leaves out 11" in (
        capsys.readouterr().out
    )

    for path in tmp_path.glob("token_cache/left_out/*.npz"):
        mishaps.flip(path)
    assert trained_on(keys | {"deduplicate": "near", "decontaminate": True}) == clean
    assert "is damaged, and is made again" in capsys.readouterr().err


def test_documents_of_a_token_file_are_left_out_too(tmp_path):
    documents = [[*range(first, first + 30), 1] for first in (2, 40, 2, 80, 40)]
    np.concatenate(documents).astype("<u2").tofile(tmp_path / "ids.bin")
    keys = kit.TINY | {"grain_train_files": str(tmp_path / "ids.bin"), "base_output_directory": str(tmp_path)}
    keys |= {"token_file_dtype": "uint16", "token_file_separator": 1, "per_device_batch_size": kit.ROWS}
    assert audit(keys)["sources"]["train"]["exact_duplicates"] == 2
    assert trained_on(keys | {"deduplicate": "exact"}) == {("ids.bin", record) for record in (1, 2, 4)}


def test_what_is_left_out_never_changes(tmp_path):
    """Pairs near the threshold fall on either side, so any change of the hashes shows. Stored runs depend on them."""
    rng = random.Random(2)
    texts = [prose(rng, 100) for _ in range(24)]
    texts += [edited(rng, text, 0.08) for text in texts]
    keys = kit.run_keys(tmp_path, grain_train_files=write(tmp_path / "a.jsonl", texts), deduplicate="near")
    kept = {record for _, record in trained_on(keys | {"max_target_length": 1024})}
    assert sorted(set(range(1, 49)) - kept) == [25, 30, 31, 33, 35, 36, 37, 42, 47]


def test_a_resume_is_exact_and_refuses_other_evaluation_data(tmp_path, capsys):
    planted = Planted(tmp_path, clean=60)
    keys = {"deduplicate": "near", "decontaminate": True, "grain_eval_files": planted.keys["grain_eval_files"]}
    run = mishaps.Run(tmp_path, planted.keys["grain_train_files"]).train(**keys)
    assert "no effect" not in capsys.readouterr().err
    resumed = run.copy(tmp_path / "elsewhere", without=[4, 5])
    resumed.train(2, **keys | {"grain_eval_files": write(tmp_path / "other.jsonl", planted.evaluation[3:])})
    assert "decontaminate: it leaves out other records" in capsys.readouterr().err
    assert resumed.train(**keys).metric() == run.metric()


def test_what_cannot_be_done_is_refused(tmp_path, monkeypatch):
    keys = kit.run_keys(tmp_path, grain_train_files=write(tmp_path / "a.jsonl", ["warp and weft"] * 5000))
    with pytest.raises(Refusal, match="nothing is evaluated"):
        trained_on(keys | {"decontaminate": True})
    with pytest.raises(Refusal, match="Every record of grain_train_files has evaluation text"):
        trained_on(keys | {"decontaminate": True, "grain_eval_files": keys["grain_train_files"]})
    monkeypatch.setattr(scan, "MOST_RECORDS", 100)
    with pytest.raises(Refusal, match="over 100 records.*datatrove"):
        audit(keys)
