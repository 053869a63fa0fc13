import json

import pytest

from tests import kit


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that has learned to go on with the alphabet."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "corpus.jsonl").write_text(json.dumps({"text": "abcdefghijklmnopqrstuvwxyz"}) + "\n")
    return kit.train(folder, grain_train_files=str(folder / "corpus.jsonl"), steps=60).folder
