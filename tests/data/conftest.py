import pytest

from MaxText.data.corpus import tokenize


@pytest.fixture(autouse=True)
def tiny_corpora_are_tokenized_in_parallel_too(monkeypatch):
    monkeypatch.setattr(tokenize, "_PARALLEL_BYTES", 0)
