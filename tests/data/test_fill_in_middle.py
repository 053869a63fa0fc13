"""`fim_rate` rewrites a share of the documents as prefix, suffix and middle, and loses no character."""

import io
import json
import random
import re

import numpy as np
import pytest
import sentencepiece

from MaxText.data.batch import HostShard
from MaxText.data.build.loaders import open_data
from MaxText.data.corpus.fill_in_middle import SENTINELS, FillInMiddle
from MaxText.errors import Refusal
from MaxText.tokenizer.sentence_piece import SentencePieceTokenizer
from tests import kit, mishaps

TEXTS = [f"def weave_{index}(warp):\n    return 'naïve' * {index}\n" for index in range(200)]


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "code.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))
    kit.write_corpus(tmp_path / "prose.jsonl")
    sources = [{"name": name, "files": str(tmp_path / f"{name}.jsonl")} for name in ("code", "prose")]
    own = {"data_mixture": sources, "tokenizer_type": "auto", "vocab_size": 320, "max_target_length": 64}
    return kit.run_keys(tmp_path, packing=False, num_epoch=1, **own)


def documents(source, own_tokenizer):
    """Returns each row's text, with `|` for a sentinel."""
    sentinels = {own_tokenizer.specials().get(name) for name in SENTINELS[0]}
    texts = []
    for loaded in source.batches(HostShard.whole(kit.ROWS)):
        if loaded.ended:
            break
        for targets, segment_ids in zip(loaded.batch.targets, loaded.batch.segment_ids, strict=True):
            ids = targets[segment_ids > 0]
            parts = np.split(ids, np.flatnonzero(np.isin(ids, list(sentinels - {None}))))
            texts += ["|".join(own_tokenizer.decode(part.tolist()) for part in parts)] * bool(len(ids))
    return sorted(texts)


def training_documents(keys):
    data = open_data(kit.config(**keys))
    return documents(data.train, data.tokenizer)


def restored(text):
    return re.sub(r"(?s)^\|(.*)\|(.*)\|(.*)", r"\1\3\2", text)


def test_one_source_is_rewritten_at_its_rate_by_the_seed_alone(keys):
    keys["data_mixture"][0]["fim_rate"] = 0.5
    cached = training_documents(keys)
    cut = [text for text in cached if text.startswith("|")]
    assert 75 < len(cut) < 125 and all("weave" in restored(text) for text in cut)
    assert sorted(restored(text) for text in cached if "def" in restored(text)) == sorted(TEXTS)
    middles = [len(text.rpartition("|")[2]) / len(restored(text)) for text in cut]
    assert np.mean(middles) == pytest.approx(1 / 3, abs=0.07)
    assert training_documents(keys | {"token_cache": False}) == cached
    assert training_documents(keys | {"data_shuffle_seed": 1}) != cached


def test_held_out_text_is_not_rewritten(keys):
    data = open_data(kit.config(fim_rate=1, eval_holdout_fraction=0.2, eval_interval=1, **keys))
    assert all(text.startswith("|") for text in documents(data.train, data.tokenizer))
    held = documents(data.evaluation, data.tokenizer)
    assert held and not any("|" in text for text in held)


def test_a_tokenizer_that_puts_a_space_before_a_text_adds_none_inside_one():
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=model, control_symbols=list(SENTINELS[4]), **options
    )
    like_llama = SentencePieceTokenizer(model.getvalue())
    for seed in range(20):
        ids = FillInMiddle(like_llama).encode(TEXTS[0], random.Random(seed), lambda part: like_llama.encode([part])[0])
        places = np.flatnonzero(np.isin(ids, list(like_llama.specials().values())))
        prefix, suffix, middle = (part[1:].tolist() for part in np.split(ids, places[1:]))
        assert like_llama.decode(prefix + middle + suffix) == TEXTS[0] or not prefix


def test_a_tokenizer_without_sentinels_is_refused(keys):
    with pytest.raises(Refusal, match="fim_rate needs a tokenizer with tokens such as"):
        open_data(kit.config(**keys | {"tokenizer_type": "bytes", "fim_rate": 0.5}))


@pytest.mark.slow
def test_a_streamed_run_resumes_bit_for_bit_and_refuses_another_rate(keys, tmp_path, capsys):
    keys = {"fim_rate": 0.5, "tokenizer_type": "auto", "vocab_size": 320, "token_cache": False}
    run = mishaps.Run(tmp_path, tmp_path / "code.jsonl").train(**keys)
    resumed = run.copy(tmp_path / "resumed", without=[4, 5]).train(2, **keys | {"fim_rate": 0.9})
    assert "fim_rate: 0.5 -> 0.9" in capsys.readouterr().err
    assert resumed.train(**keys).metric() == run.metric()
