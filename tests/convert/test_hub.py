"""The hub when it is in trouble, or has moved on."""

import types
from unittest import mock

import numpy as np
import pytest

from MaxText import hub
from MaxText.convert import hf_files
from MaxText.data.corpus.files import File
from MaxText.data.formats import hf
from MaxText.errors import RunFailure
from tests import mishaps


def unavailable():
    from huggingface_hub.errors import LocalEntryNotFoundError

    error = LocalEntryNotFoundError("The file is neither on the hub nor in the cache.")
    error.__cause__ = Exception("503")
    error.__cause__.response = types.SimpleNamespace(status_code=503)
    return error


def test_a_503_is_tried_again_and_is_never_a_missing_file(monkeypatch):
    monkeypatch.setattr(hub, "_SECONDS_BEFORE_EACH_RETRY", (0, 0))
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=[unavailable(), "/cache/config.json"]):
        assert hub.download("owner/name", "config.json").name == "config.json"
    with mock.patch("huggingface_hub.hf_hub_download", side_effect=unavailable()), pytest.raises(RunFailure):
        hub.download("owner/name", "generation_config.json")


def test_a_run_stays_on_its_commit_of_a_data_set(tmp_path):
    head = ["a" * 40]

    def find(path, folder, files, split, token, name, revision):
        address = f"hf://datasets/{path}@{revision or head[0]}/{name}.parquet"
        return [File(address, 2**30, "hf", "", lambda _: iter([{"text": "warp and weft"}] * 99))], address

    run = mishaps.Run(tmp_path, "")
    keys = {"hf_path": "owner/corpus", "hf_name": "en", "learning_rate_schedule_steps": 6}
    with mock.patch.object(hf, "find", find):
        run.train(steps=2, **keys)
        head[0] = "b" * 40
        assert len(run.train(steps=4, **keys).metric()) == 4
        run.train(2, hf_revision="b" * 40, **keys)


@pytest.mark.peer
def test_a_tensor_is_read_from_the_hub_without_a_download():
    source = hf_files.find("hf://HuggingFaceTB/SmolLM2-135M")
    name = "model.layers.3.self_attn.k_proj.weight"
    with mock.patch("huggingface_hub.try_to_load_from_cache", return_value=None):
        remote = source._open(["model.safetensors"], may_download=False)
    assert remote.is_remote
    np.testing.assert_array_equal(remote.read(name), source.tensors().read(name))
