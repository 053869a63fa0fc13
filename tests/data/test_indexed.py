import collections
import itertools
import json

import numpy as np
import pytest

from MaxText.data.batch import Share
from MaxText.data.indexed import IndexedSource, TokenRows

DOCUMENTS = [np.arange(size, dtype=np.int32) + 100 * number for number, size in enumerate([41, 2, 9, 1, 8, 17, 3])]


def source(masked=True, passes=0):
    return IndexedSource(TokenRows(DOCUMENTS, 8, masked), seed=1, passes=passes, workers=1)


@pytest.mark.parametrize("masked", [True, False])
def test_each_token_is_a_target_once_per_pass(masked):
    pairs = collections.Counter()
    for batch, _, _ in itertools.islice(source(masked, passes=2).batches(Share.whole(3)), 20):
        real = batch.loss_weights > 0
        pairs.update(zip(batch.inputs[real].tolist(), batch.targets[real].tolist(), strict=True))
    documents = DOCUMENTS if masked else [np.concatenate(DOCUMENTS)]
    assert pairs == {pair: 2 for document in documents for pair in itertools.pairwise(document.tolist())}


def test_any_state_resumes_on_any_share_of_the_rows():
    straight = list(itertools.islice(source().batches(Share.whole(4)), 9))
    for before, after in itertools.pairwise(straight):
        resumed = next(source().batches(Share(4, (2, 3)), [json.loads(json.dumps(before.state))]))
        np.testing.assert_array_equal(resumed.batch, [array[2:] for array in after.batch])
