"""A bucket on loopback: the emulator, behind a proxy that can be slow, fail now and then, or act as a zonal bucket."""

import collections
import contextlib
import http.client
import http.server
import json
import random
import socket
import subprocess
import sys
import threading
import time

import pytest

from tests import kit

# The emulator leaves out a header that the real service sends, and that TensorStore needs for its conditional writes.
SERVE = """
import socketserver, sys, time
from gcp_storage_emulator.handlers import objects

def download(request, response, storage, plain=objects.download):
    plain(request, response, storage)
    if response.status < 300:
        names = request.params["bucket_name"], request.params["object_id"]
        response["x-goog-generation"] = storage.get_file_obj(*names)["generation"]

objects.download, socketserver.TCPServer.request_queue_size = download, 256
from gcp_storage_emulator.server import create_server
create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="looms").start()
time.sleep(3600)
"""


class Bucket(http.server.ThreadingHTTPServer):
    """gs://looms. `files` reaches it without the proxy."""

    request_queue_size = 1024

    def __init__(self, emulator_port, folder):
        import gcsfs

        super().__init__(("127.0.0.1", 0), _Relay)
        self.emulator_port = emulator_port
        self.folder = folder
        self.latency = 0.0
        self.failing_share = 0.0
        self.is_zonal = False
        self.answers = collections.Counter()  # By status.
        self.rng = random.Random(0)
        url = f"http://127.0.0.1:{emulator_port}"
        self.files = gcsfs.GCSFileSystem(token="anon", endpoint_url=url, use_listings_cache=False)

    @property
    def variables(self):
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": url,
            "TENSORSTORE_GCS_HTTP_URL": url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",  # TensorStore then looks for no credentials.
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "no_proxy": "127.0.0.1",
            "HOME": str(self.folder),
        }

    def maxloom(self, command, keys):
        return kit.finish(kit.start(command, *kit.arguments(keys), env=self.variables, cwd=self.folder))

    def download(self, name, target):
        for path in self.files.find(f"looms/{name}"):
            copy = target / path.removeprefix(f"looms/{name}/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not path.endswith("/"):
                copy.write_bytes(self.files.cat_file(path))

    def handle_error(self, *_):
        """A client may hang up."""


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        bucket = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(bucket.latency)
        if bucket.rng.random() < bucket.failing_share:
            return self.refuse(503, "Service Unavailable")
        if bucket.is_zonal and ("/compose" in self.path or "/rewriteTo/" in self.path):
            return self.refuse(400, "This operation is not supported in a zonal bucket.")
        connection = http.client.HTTPConnection("127.0.0.1", bucket.emulator_port)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        return self.answer(response.status, response.getheaders(), response.read())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def refuse(self, status, message):
        self.answer(status, [], json.dumps({"error": {"code": status, "message": message}}).encode())

    def answer(self, status, headers, body):
        self.server.answers[status] += 1
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-c", SERVE, str(port)], cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            with Bucket(port, folder) as proxy:
                threading.Thread(target=proxy.serve_forever, daemon=True).start()
                yield proxy
                proxy.shutdown()
        finally:
            server.kill()


@pytest.fixture
def bucket(tmp_path):
    pytest.importorskip("gcp_storage_emulator")
    with serving(tmp_path) as served:
        yield served
