"""A saved position gives the same following batches, for any reader, hosts and workers."""

import json
import os
import shutil

import numpy as np
import pytest

from MaxText.errors import Refusal
from tests.data import samples
from tests.data.samples import CACHED, MODES, READERS, STREAMED, check_resumes, mixture


@pytest.mark.parametrize("kind", READERS)
def test_every_reader_resumes_from_every_step(tmp_path, kind):
    keys, _ = samples.write(tmp_path / "data", kind, 3)
    for seed, mode in enumerate([CACHED, STREAMED | {"data_streams": 2}]):
        check_resumes(tmp_path, keys | mode, [seed, *kind.encode()], count=10)


@MODES
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_mixture_unit": "token", "num_epoch": 3},
        {"mask_across_documents": False},
        {"packing": False, "eval_holdout_fraction": 0.2},
        {"use_truncation": True, "enable_data_shuffling": False},
    ],
    ids=str,
)
def test_mixtures_resume_from_every_step(tmp_path, mode, options):
    check_resumes(tmp_path, mixture(tmp_path)[0] | mode | options, 0)


def test_blocks_of_a_large_file_resume_past_the_end_of_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr("MaxText.data.corpus.corpus._MIN_BLOCK", 37)
    keys, _ = samples.write(tmp_path / "data", "jsonl")
    check_resumes(tmp_path, keys | {"token_cache": False, "shuffle_buffer_size": 5, "num_epoch": 2}, 0, count=16)


def test_dropout_and_routing_resume_exactly(tmp_path):
    entries = [{"name": name, "files": __file__, "tokenizer": name} for name in ("bytes", "assets/tokenizer.demo")]
    keys = {
        "tokenizer_dropout": 0.2,
        "suitable_tokenizer_probability": 0.5,
        "vocab_size": 5000,
        "shuffle_buffer_size": 6,
    }
    (tmp_path / "code.jsonl").write_text("".join(json.dumps({"text": f"import os{n}"}) + "\n" for n in range(9)))
    check_resumes(tmp_path, keys | {"data_mixture": [e | {"files": tmp_path / "code.jsonl"} for e in entries]}, 0, 8)


@MODES
@pytest.mark.parametrize("stop", [3, 4, 5, 9])
def test_more_epochs_go_on_where_fewer_stopped(tmp_path, mode, stop):
    keys, (short, long) = mixture(tmp_path, weights=(9, 1))
    first = samples.take(samples.data(tmp_path, num_epoch=1, **keys, **mode).train, stop)
    source = samples.data(tmp_path, num_epoch=3, **keys, **mode).train
    second = samples.take(source, 1, states=first[-1][1])
    rest = samples.until_the_end(source, states=second[-1][1])
    assert samples.pairs([*(step[0] for step in first + second), *rest]) == samples.pairs_of(short + long, 3)


def test_a_run_stays_streamed_or_cached_as_it_began(tmp_path):
    keys, _ = samples.write(tmp_path / "data", "jsonl")
    for began in (True, False):
        before, after = samples.take(samples.data(tmp_path, token_cache=began, **keys).train, 2)
        resumed = samples.take(samples.data(tmp_path, token_cache=not began, **keys).train, 1, states=before[1])
        np.testing.assert_array_equal(resumed[0][0], after[0])


def test_positions_that_do_not_fit_are_refused(tmp_path):
    keys = samples.write(tmp_path / "data", "jsonl")[0] | STREAMED
    source = samples.data(tmp_path, **keys).train
    states = samples.take(source, 1, hosts=2)[0][1]
    for options, message in [
        ({"states": states[:1]}, "lacks the position of data stream 2"),
        ({"states": states, "rows": 6}, "6 rows cannot be shared by data_streams=4"),
        ({"states": [{"format": 4}]}, "newer maxloom"),
    ]:
        with pytest.raises(Refusal, match=message):
            samples.take(source, 1, **options)


def test_identity_follows_content_and_not_place_or_time(tmp_path):
    keys, _ = samples.write(tmp_path / "data", "jsonl", 3)
    identity = samples.data(tmp_path, **keys).identity
    file = shutil.copytree(tmp_path / "data", tmp_path / "moved") / "part1.jsonl"
    os.utime(file, (0, 0))
    keys["grain_train_files"] = str(tmp_path / "moved")
    assert samples.data(tmp_path, **keys).identity == identity
    file.write_text(file.read_text().replace('"id": 1', '"id": 7'))
    changed = samples.data(tmp_path, **keys).identity
    assert [key for key in identity if identity[key] != changed[key]] == ["grain_train_files"]


def test_a_mixtures_identity_has_its_weights_but_not_its_paths(tmp_path):
    here, there, other = (
        samples.data(tmp_path, **mixture(tmp_path / name, weights)[0]).identity
        for name, weights in [("here", (3, 1)), ("there", (3, 1)), ("other", (2, 1))]
    )
    assert here == there != other


@pytest.mark.parametrize(
    ("state", "first_inputs"),
    [
        ({"format": 1, "rows": 20, "passes": 0, "before": []}, [118, 181, 25, 172]),
        (
            {
                "format": 1,
                "count": 1,
                "streams": {
                    "0": {
                        "origin": {
                            "buffer": 3,
                            "begun": None,
                            "skip": 0,
                            "limit": 0,
                            "sources": [
                                {"position": [1, 1, 58, 2], "amount": 32, "passes": 1.5936507936507938},
                                {"position": [0, 1, 36, 6], "amount": 10, "passes": 1.0},
                            ],
                        },
                        "served": 2,
                        "tokens": [66, 94],
                    }
                },
            },
            [129, 37, 149, 12],
        ),
    ],
)
def test_states_of_format_1_keep_their_meaning(tmp_path, state, first_inputs):
    source = samples.data(tmp_path, shuffle_buffer_size=6, data_mixture_unit="document", **mixture(tmp_path)[0]).train
    assert samples.take(source, 1, states=[state])[0][0].inputs[:, 0].tolist() == first_inputs
