"""Objects that are stored with `Content-Encoding: gzip`, as `gcloud storage cp -Z` leaves them."""

import gzip
import http.server
import json
import threading
import urllib.parse

import pytest

from MaxText import storage
from MaxText.errors import Refusal
from tests.data import samples

pytestmark = pytest.mark.peer


class Transcoding(http.server.BaseHTTPRequestHandler):
    """Lists each file of a folder with its compressed size, and ignores ranges, as Cloud Storage documents."""

    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        name = urllib.parse.unquote(url.path.partition("/o/")[2])
        files = {str(path.relative_to(self.server.folder)): path for path in self.server.folder.glob("data/*")}
        stored = {name: gzip.compress(path.read_bytes()) for name, path in files.items()}
        entries = {
            name: {"name": name, "bucket": "looms", "size": len(content), "crc32c": "x", "contentEncoding": "gzip"}
            for name, content in stored.items()
        }
        if not name:
            prefix = urllib.parse.parse_qs(url.query).get("prefix", [""])[0]
            self.answer(json.dumps({"items": [entries[name] for name in entries if name.startswith(prefix)]}).encode())
        elif name not in files:
            self.send_error(404)
        elif "alt=media" not in url.query:
            self.answer(json.dumps(entries[name]).encode())
        elif self.server.decompresses:
            self.answer(files[name].read_bytes())
        else:
            self.answer(stored[name], ("Content-Encoding", "gzip"))

    def answer(self, body, *headers):
        self.send_response_only(200)
        for header in (("Content-Length", len(body)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(params=[True, False], ids=["decompressed by the server", "by the client"])
def served(tmp_path, monkeypatch, request):
    gcsfs = pytest.importorskip("gcsfs.core")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Transcoding) as server:
        server.folder = tmp_path
        server.decompresses = request.param
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        client = gcsfs.GCSFileSystem(token="anon", endpoint_url=url, use_listings_cache=False)
        monkeypatch.setattr(storage, "_bucket", lambda _: client)
        monkeypatch.setattr(storage, "_decoded", {}, raising=False)
        yield
        server.shutdown()


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "megatron"])
def test_every_document_is_read(tmp_path, served, kind):
    keys, documents = samples.write(tmp_path / "data", kind, 3)
    remote = {key: str(value).replace(str(tmp_path), "gs://looms") for key, value in keys.items()}
    data = samples.data(tmp_path, num_epoch=1, token_cache=False, **remote)
    assert samples.pairs(samples.until_the_end(data.train)) == samples.pairs_of(documents)


def test_the_size_and_the_ranges_are_those_of_the_content_and_too_much_is_refused(tmp_path, served, monkeypatch):
    (tmp_path / "data").mkdir()
    for name in "ab":
        (tmp_path / "data" / name).write_bytes(b"warp" * 1000 + b"weft")
    with storage.open_bytes("gs://looms/data/a") as stream:
        assert len(stream.read()) == storage.stat("gs://looms/data/a").size == 4004
    storage._decoded.clear()
    assert storage.read_range("gs://looms/data/a", 3998, 4002) == b"rpwe"
    monkeypatch.setattr(storage, "_MOST_ENCODED_BYTES", 60)
    with pytest.raises(Refusal, match="--clear-content-encoding"):
        storage.find("gs://looms/data")
