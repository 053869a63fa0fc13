"""The hub when it is in trouble, or has moved on."""

import functools
import http.server
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from MaxText import hub
from MaxText.data.formats import hf
from MaxText.data.formats.files import File
from MaxText.errors import RunFailure
from MaxText.interop import hf_files
from tests import mishaps


@pytest.fixture(autouse=True)
def nothing_remembered():
    hub.forget()
    yield
    hub.forget()


class Hub(http.server.BaseHTTPRequestHandler):
    """A hub with one file, whose /resolve/ addresses count against a limit and lead to signed ones."""

    CONTENT = bytes(range(256))

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        state = self.server.state
        if state.failures:
            state.failures -= 1
            return self.answer(503, {})
        if "/resolve/" not in self.path:
            state.tokens_at_storage.add(self.headers.get("Authorization"))
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            is_valid = self.path == f"/signed/{state.signature}"
            return self.answer(206, {}, self.CONTENT[first : last + 1]) if is_valid else self.answer(403, {})
        if state.limited_for > 0:
            return self.answer(429, {"RateLimit": f'"resolvers";r=0;t={state.limited_for:.0f}'})
        state.resolved.append(self.path)
        facts = {"X-Repo-Commit": "c" * 40, "X-Linked-Etag": "e" * 64, "X-Linked-Size": len(self.CONTENT)}
        return self.answer(302, facts | {"Location": f"{state.storage}/signed/{state.signature}"})

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def limited_hub(monkeypatch):
    """The state of a hub and of its storage, both on loopback. Sleeping only lets the limit's window pass."""
    state = types.SimpleNamespace(signature=1, limited_for=0, failures=0, resolved=[], tokens_at_storage=set())
    servers = [http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) for _ in range(2)]
    for server in servers:
        server.state = state
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    state.endpoint, state.storage = (f"http://127.0.0.1:{server.server_port}" for server in servers)

    def url(model, name, revision=None):
        return f"{state.endpoint}/{model}/resolve/{revision or 'main'}/{name}"

    def sleep(seconds):
        state.limited_for -= seconds

    monkeypatch.setattr("huggingface_hub.hf_hub_url", url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=AssertionError("downloaded whole")))
    monkeypatch.setattr("huggingface_hub.utils._http.time", mock.Mock(wraps=time, sleep=sleep))
    yield state
    for server in servers:
        server.shutdown()
        server.server_close()


def test_parts_of_a_file_cost_one_request_of_the_hub_and_one_more_when_its_address_expires(limited_hub):
    def read_all(file):
        with ThreadPoolExecutor(4) as pool:
            return b"".join(pool.map(lambda start: file.read(start, start + 16), range(0, 256, 16)))

    file = hub.locate("owner/name", "model.safetensors", "secret")
    assert read_all(file) == Hub.CONTENT and len(limited_hub.resolved) == 1
    limited_hub.signature = 2
    assert read_all(file) == Hub.CONTENT
    assert limited_hub.resolved[1:] == [f"/owner/name/resolve/{'c' * 40}/model.safetensors"]
    assert limited_hub.tokens_at_storage == {None}


def test_a_rate_limit_is_waited_out_for_as_long_as_its_header_says(limited_hub):
    limited_hub.limited_for = 280
    assert hub.locate("owner/name", "model.safetensors").read(3, 5) == Hub.CONTENT[3:5]
    assert -30 < limited_hub.limited_for <= 0


def test_a_503_is_tried_again_and_is_never_a_missing_file(limited_hub, tmp_path):
    limited_hub.failures = 2
    file = hub.locate("owner/name", "model.safetensors")
    limited_hub.failures = 2
    assert file.read(3, 5) == Hub.CONTENT[3:5]
    limited_hub.failures = 99
    with pytest.raises(RunFailure, match="The hub does not answer"):
        file.read(3, 5)
    with pytest.raises(RunFailure, match="The hub does not answer"):
        hub.locate("owner/name", "other.safetensors")
    download = functools.partial(hf_hub_download, endpoint=limited_hub.endpoint, cache_dir=tmp_path)
    with mock.patch("huggingface_hub.hf_hub_download", download), pytest.raises(RunFailure):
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
