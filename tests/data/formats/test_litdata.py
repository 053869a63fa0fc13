import json

import numpy as np

from tests.data import samples


def test_litdata_gives_the_librarys_blocks_and_the_tails_that_it_drops(tmp_path, reference_data):
    folder = reference_data / "data" / "litdata"
    keys = {"mask_across_documents": False, "enable_data_shuffling": False, "num_epoch": 1, "vocab_size": 2048}
    batches = samples.until_the_end(samples.data(tmp_path, grain_train_files=str(folder), **keys).train)
    tokens = np.concatenate([batches[0].inputs[0, :1], *(batch.targets[batch.loss_weights > 0] for batch in batches)])
    sizes = [chunk["dim"] for chunk in json.loads((folder / "index.json").read_text())["chunks"]]
    chunks = np.split(tokens, np.cumsum(sizes)[:-1])
    blocks = np.load(next(folder.parent.rglob("litdata_blocks_of_17.npy")))
    np.testing.assert_array_equal(np.concatenate([chunk[: len(chunk) // 17 * 17] for chunk in chunks]), blocks.ravel())
    assert len(tokens) == sum(sizes) > blocks.size
    for number, chunk in enumerate(chunks):
        assert (folder / f"chunk-0-{number}.bin").read_bytes().endswith(chunk.astype("<i4").tobytes())
