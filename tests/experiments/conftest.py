import pytest

from tests import kit


@pytest.fixture(autouse=True)
def one_device():
    with kit.on_devices(1):
        yield


@pytest.fixture
def keys(tmp_path):
    """The keys of a tiny run on text, with a holdout."""
    kit.write_corpus(tmp_path / "corpus.jsonl", documents=200)
    own = {"eval_interval": 100, "eval_holdout_fraction": 0.2, "base_num_decoder_layers": 1}
    return kit.run_keys(tmp_path / "runs", grain_train_files=str(tmp_path / "corpus.jsonl"), run_name="S") | own
