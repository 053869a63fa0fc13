"""Seeded folders that `transformers` 5 or 4.57 saved keep their ids, logits and greedy text, in and out."""

import functools
import os

import numpy as np
import pytest

from MaxText import pyconfig
from MaxText.inference.text import encode_prompt
from MaxText.store.implied_keys import config_for_trained
from MaxText.store.tokenizers import tokenizer_of_trained
from MaxText.tokenizer import hf_export
from tests import kit
from tests.interop import folders
from tests.interop import saved_by_transformers as peer

pytestmark = pytest.mark.peer

# The odd seeds are saved by 4.57. More can be tried with, say, TOKENIZER_SEEDS=500.
TOKENIZER_SEEDS = range(100, 100 + int(os.environ.get("TOKENIZER_SEEDS", 50)))
MODEL_SEEDS = range(int(os.environ.get("MODEL_SEEDS", 10)))

observed = functools.cache(peer.observe)


@pytest.fixture(scope="module")
def sources(tmp_path_factory, in_4_57):
    root = tmp_path_factory.mktemp("sources")
    paths = {seed: root / str(seed) for seed in (*MODEL_SEEDS, *TOKENIZER_SEEDS)}
    in_4_57([("save", seed, folder, seed in MODEL_SEEDS) for seed, folder in paths.items() if seed % 2])
    for seed, folder in paths.items():
        if not seed % 2:
            peer.save(seed, folder, seed in MODEL_SEEDS)
        if seed in MODEL_SEEDS:
            peer.add_stop_token(folder, in_config=seed % 3 == 0)
    return paths


@pytest.fixture(scope="module")
def exports(sources, tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    for seed, source in sources.items():
        target = root / str(seed)
        if seed in MODEL_SEEDS:
            folders.export(source, target)
        else:
            config = {"config.json": (source / "config.json").read_bytes()}
            folders.write_files(target, hf_export.files(*our_tokenizer(source)) | config)
    return {seed: root / str(seed) for seed in sources}


@pytest.fixture(scope="module")
def exports_in_4_57(exports, in_4_57):
    return dict(zip(exports, in_4_57([("observe", folder) for folder in exports.values()]), strict=True))


def our_tokenizer(folder):
    config = config_for_trained(pyconfig.Request(overrides={"load_parameters_path": str(folder)}))
    return tokenizer_of_trained(config), config.tokenizer.add_bos


def our_ids(folder):
    found, add_bos = our_tokenizer(folder)
    return [encode_prompt(found, text, add_bos) for text in peer.TEXTS]


def assert_same(actual, expected):
    if "logits" in expected:
        kit.assert_close(np.array(actual["logits"]), np.array(expected["logits"]), 1e-4)
    assert actual | {"logits": None} == expected | {"logits": None}


@pytest.mark.parametrize("seed", [*TOKENIZER_SEEDS, *MODEL_SEEDS])
def test_in_a_tokenizer_gives_the_same_ids(seed, sources):
    expected = observed(sources[seed])
    found, _ = our_tokenizer(sources[seed])
    assert our_ids(sources[seed]) == expected["ids"]
    assert (found.vocab_size, found.eos_id) == (expected["size"], expected["roles"]["eos"])


@pytest.mark.parametrize("seed", MODEL_SEEDS)
def test_in_a_model_gives_the_same_logits_and_stops_at_the_same_text(seed, sources):
    expected = observed(sources[seed])
    model = kit.load(sources[seed], dtype="float32")
    kit.assert_close(model.logits(peer.TOKENS), np.array(expected["logits"]), 1e-4)
    assert len(expected["greedy"][0]) <= 3
    completions = model.generate(peer.PROMPTS, max_new_tokens=peer.NEW_TOKENS)
    assert [prompt + text for prompt, text in zip(peer.PROMPTS, completions, strict=True)] == expected["texts"]


@pytest.mark.parametrize("seed", [*TOKENIZER_SEEDS, *MODEL_SEEDS])
def test_out_everything_comes_back_in_both_versions(seed, sources, exports, exports_in_4_57):
    expected = observed(sources[seed])
    assert_same(peer.observe(exports[seed]), expected)
    assert_same(exports_in_4_57[seed], expected)
    assert our_ids(exports[seed]) == expected["ids"]
