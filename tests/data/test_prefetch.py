"""Batches on their way to the devices."""

import contextlib
import itertools
import threading

import jax
import numpy as np
import pytest

from MaxText.data.prefetch import Prefetcher
from MaxText.errors import RunFailure
from tests.data import samples
from tests.data.samples import MODES


def prefetched(source):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "data"), jax.P("data"))
    return contextlib.closing(Prefetcher(source, samples.ROWS, sharding))


@MODES
def test_the_end_comes_after_the_last_batch_and_closing_leaves_no_thread(tmp_path, mode):
    keys, _ = samples.write(tmp_path / "data", "jsonl", 3)
    source = samples.data(tmp_path, num_epoch=1, **keys, **mode).train
    expected = samples.until_the_end(source)
    threads = set(threading.enumerate())
    with prefetched(source) as prefetcher:
        loaded = list(itertools.islice(prefetcher, len(expected) + 2))
    assert [each.ended for each in loaded] == [False] * len(expected) + [True] * 2
    np.testing.assert_array_equal([each.batch for each in loaded[:-2]], expected)
    assert set(threading.enumerate()) <= threads


def test_an_error_waits_for_the_batch_that_it_spoils(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "seven.."}\n' * 9 + "oops\n")
    keys = {"token_cache": False, "enable_data_shuffling": False, "shuffle_buffer_size": 4, "tokenizer_type": "bytes"}
    with prefetched(samples.data(tmp_path, grain_train_files=str(tmp_path / "a.jsonl"), **keys).train) as prefetcher:
        assert [np.sum(jax.device_get(next(prefetcher).batch.loss_weights)) for _ in range(2)] == [32, 32]
        with pytest.raises(RunFailure, match="line 10 is not JSON"):
            next(prefetcher)
