import pytest

from tests import kit
from tests.chat import material


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A run on bytes, with no room in its vocabulary and no chat template."""
    folder = tmp_path_factory.mktemp("base")
    kit.write_corpus(folder / "corpus.jsonl")
    return kit.train(folder, grain_train_files=str(folder / "corpus.jsonl"), vocab_size=258).folder


@pytest.fixture(scope="session")
def tuned(base, tmp_path_factory):
    """That run, after it has learned the answers of `material.LESSONS`."""
    return material.tune(tmp_path_factory.mktemp("tuned"), base, steps=150).folder
