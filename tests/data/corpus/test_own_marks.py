"""Text that has its BOS and EOS already."""

import json

import numpy as np
import pytest
import tokenizers

from tests.data import samples

TEXTS = ["<s> a b </s>", "<s> a", "b </s>", "a <s> b"]
EXPECTED = [[0, 2, 3, 1], [0, 2, 1], [0, 3, 1], [0, 2, 0, 3, 1]]


@pytest.fixture
def keys(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "a": 2, "b": 3}, unk_token="a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.add_special_tokens(["<s>", "</s>"])
    (tmp_path / "words").mkdir()
    words.save(str(tmp_path / "words" / "tokenizer.json"))
    (tmp_path / "words" / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    return {"grain_train_files": str(tmp_path / "a.jsonl"), "tokenizer_path": str(tmp_path / "words")}


@pytest.fixture(autouse=True)
def nothing_said_yet(monkeypatch):
    monkeypatch.setattr("MaxText.console._said", set())


def documents(folder, **keys):
    keys |= {"num_epoch": 1, "packing": False, "enable_data_shuffling": False, "max_target_length": 32}
    return list(samples.segments(samples.until_the_end(samples.data(folder, **keys).train)))


@pytest.mark.parametrize("cached", [True, False])
def test_it_gets_no_second_one(tmp_path, keys, capsys, cached):
    assert documents(tmp_path, token_cache=cached, **keys) == EXPECTED
    assert capsys.readouterr().err.count("already get no second one") == 2


def test_nor_does_a_long_text(tmp_path, keys, monkeypatch):
    monkeypatch.setattr("MaxText.data.formats.text._LONG_BYTES", 4)
    (tmp_path / "a.txt").write_text(TEXTS[0])
    assert documents(tmp_path, **keys | {"grain_train_files": str(tmp_path / "a.txt")}) == EXPECTED[:1]


def test_a_tokenizer_that_reads_them_as_text_is_told_to_take_markers(tmp_path, keys, capsys):
    keys |= {"tokenizer_path": "", "tokenizer_type": "bytes"}
    assert documents(tmp_path, **keys)[0] == [samples.BOS, *TEXTS[0].encode(), samples.EOS]
    assert "List '<s>=<s>' in special_markers" in capsys.readouterr().err
    marked = documents(tmp_path, special_markers=["<s>=<s>", "</s>=</s>"], **keys)
    assert marked[0] == [samples.BOS, *b" a b ", samples.EOS]


def test_an_older_cache_that_has_them_twice_serves_only_the_runs_that_began_with_it(tmp_path, keys):
    documents(tmp_path, **keys)
    (tokens,) = tmp_path.glob("runs/token_cache/v1-*/tokens.bin")
    ledger = json.loads(tokens.with_name("ledger.json").read_text())
    del ledger["sums"], ledger["xxh3_64"]  # That release kept no checksums.
    tokens.with_name("ledger.json").write_text(json.dumps(ledger))
    np.memmap(tokens, "<u2", "r+")[11] = 0
    assert documents(tmp_path, **keys) == EXPECTED
    assert documents(tmp_path, data_rules=1, **keys) == [*EXPECTED[:3], [0, 0, 0, 3, 1]]
