import collections

import numpy as np
import pytest

from MaxText.data.order.mixing import Interleaving
from MaxText.errors import Refusal
from tests.data import samples
from tests.data.samples import mixture


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("unit", "share"), [("token", 3 / 4), ("document", 3 * 2 / (3 * 2 + 8))])
def test_weights_count_documents_or_tokens_and_the_metrics_say_so(tmp_path, cache, unit, share):
    keys, _ = mixture(tmp_path)
    steps = samples.take(
        samples.data(tmp_path, data_mixture_unit=unit, token_cache=cache, shuffle_buffer_size=8, **keys).train, 100
    )
    targets = np.concatenate([batch.targets[batch.loss_weights > 0] for batch, _, _ in steps])
    metrics = steps[-1][2]
    assert (targets < 100).mean() == pytest.approx(share, abs=0.01)
    assert (metrics["data/tokens/short"], metrics["data/tokens/long"]) == (
        (targets < 100).sum(),
        (targets >= 100).sum(),
    )
    assert metrics["data/passes/short"] == pytest.approx(metrics["data/tokens/short"] / 40, abs=0.2)
    assert metrics["data/passes/long"] == pytest.approx(metrics["data/tokens/long"] / 80, abs=0.2)


@pytest.mark.parametrize("mode", [{"token_cache": True}, {"token_cache": False, "data_streams": 2}])
def test_with_num_epoch_every_source_is_read_that_often(tmp_path, mode):
    keys, (short, long) = mixture(tmp_path, kinds=("ids.parquet", "litdata"))
    batches = samples.until_the_end(samples.data(tmp_path, num_epoch=2, **keys, **mode).train, hosts=2)
    assert samples.pairs(batches) == samples.pairs_of(short + long, 2)


def test_a_source_of_weight_zero_is_not_read(tmp_path):
    keys, (short, _) = mixture(tmp_path, weights=(1, 0))
    assert samples.pairs(samples.until_the_end(samples.data(tmp_path, num_epoch=1, **keys).train)) == samples.pairs_of(
        short
    )


def test_any_interleaving_gives_each_sequence_of_each_source_once():
    rng = np.random.default_rng(0)
    for _ in range(30):
        limits = rng.integers(1, 30, rng.integers(1, 6)).tolist()
        interleaving = Interleaving(rng.random(len(limits)) ** 4 + 1e-9, limits)
        seen = collections.Counter()
        for row in range(interleaving.total):
            assert interleaving.counts(row) == [seen[source] for source in range(len(limits))]
            source, number = interleaving.locate(row)
            assert number == seen[source]
            seen[source] += 1
        assert interleaving.counts(interleaving.total) == limits


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data_mixture": [{"name": "a", "files": "x"}] * 2}, "Give each source its own"),
        ({"data_mixture": [{"name": "a", "files": "x", "weight": -1}]}, "greater than or equal to 0"),
        ({"data_mixture": [{"name": "a", "files": "x", "weight": 0}]}, "Every weight"),
        ({"data_mixture": [{"name": "a", "file": "x"}]}, "files: Field required"),
        ({"data_mixture": [{"name": "a", "files": "absent"}]}, "data_mixture's a: no file matches absent"),
        ({"data_mixture": [{"name": "a", "files": "x"}], "grain_train_files": "x"}, "both name training data"),
    ],
)
def test_a_bad_mixture_is_refused(tmp_path, keys, message):
    with pytest.raises(Refusal, match=message):
        samples.data(tmp_path, **keys)
