"""A bucket on loopback, behind a proxy that can be slow, fail now and then, or act as a zonal bucket.

gs:// is an emulator. s3:// is moto, or the MinIO program that the variable MINIO names.
"""

import collections
import contextlib
import http.client
import http.server
import json
import os
import random
import re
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
SERVE_S3 = """
import sys, time
from moto.moto_server.threaded_moto_server import ThreadedMotoServer
ThreadedMotoServer("127.0.0.1", int(sys.argv[1]), verbose=False).start()
time.sleep(3600)
"""
KEY = "loom-key"
SECRET = "never-to-be-shown"
REGION = "eu-north-1"


class Bucket(http.server.ThreadingHTTPServer):
    """gs://looms. `files` reaches it without the proxy."""

    url = "gs://looms"
    request_queue_size = 1024

    def __init__(self, emulator_port, folder):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.emulator_port = emulator_port
        self.folder = folder
        self.latency = 0.0
        self.failing_share = 0.0
        self.is_zonal = False
        self.answers = collections.Counter()  # By status.
        self.rng = random.Random(0)
        self.on_request = lambda method, path: None  # If it returns true, the request fails.
        self.strays = []  # Requests that were meant for another address.
        self.files = self.connect(f"http://127.0.0.1:{emulator_port}")

    @staticmethod
    def server(port):
        """Returns the command of the server behind the proxy."""
        return [sys.executable, "-c", SERVE, str(port)]

    def connect(self, url):
        import gcsfs

        return gcsfs.GCSFileSystem(token="anon", endpoint_url=url, use_listings_cache=False)

    def objection(self, headers):
        """Returns the status and the code with which a request is refused, if it is."""

    def error(self, status, message):
        return json.dumps({"error": {"code": status, "message": message}})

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

    def start(self, command, keys, **variables):
        return kit.start(command, *kit.arguments(keys), env=self.variables | variables, cwd=self.folder)

    def maxloom(self, command, keys, exit_code=0, **variables):
        return kit.finish(self.start(command, keys, **variables), exit_code)

    def download(self, name, target):
        for path in self.files.find(f"looms/{name}"):
            copy = target / path.removeprefix(f"looms/{name}/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            if not path.endswith("/"):
                copy.write_bytes(self.files.cat_file(path))

    def handle_error(self, *_):
        """A client may hang up."""


class S3Bucket(Bucket):
    """s3://looms, in a store that has no conditional writes and that insists on its key and its region."""

    url = "s3://looms"

    @staticmethod
    def server(port):
        if minio := os.environ.get("MINIO"):
            settings = [f"MINIO_ROOT_USER={KEY}", f"MINIO_ROOT_PASSWORD={SECRET}", f"MINIO_SITE_REGION={REGION}"]
            quiet = ["MINIO_UPDATE=off", "MINIO_BROWSER=off", "HOME=."]
            return ["env", *settings, *quiet, minio, "server", "--quiet", f"--address=127.0.0.1:{port}", ".minio"]
        return [sys.executable, "-c", SERVE_S3, str(port)]

    def connect(self, url):
        import s3fs

        place = {"endpoint_url": url, "client_kwargs": {"region_name": REGION}, "config_kwargs": {"proxies": {}}}
        files = s3fs.S3FileSystem(key=KEY, secret=SECRET, use_listings_cache=False, **place)
        files.call_s3("create_bucket", Bucket="looms", CreateBucketConfiguration={"LocationConstraint": REGION})
        return files

    def objection(self, headers):
        if not re.search(rf"Credential={KEY}/\d+/{REGION}/s3/", headers.get("Authorization", "")):
            return 403, "InvalidAccessKeyId"
        if "If-None-Match" in headers and int(headers.get("Content-Length", 0)):
            return 501, "NotImplemented"
        return None

    def error(self, status, message):
        return f"<Error><Code>{message.replace(' ', '')}</Code><Message>{message}</Message></Error>"

    @property
    def variables(self):
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "AWS_ENDPOINT_URL": url,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            # A request for any other address comes here too, and goes no further.
            **dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], url),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
            "HOME": str(self.folder),
        }


class _Relay(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        bucket = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(bucket.latency)
        if not self.path.startswith("/"):
            bucket.strays.append(self.path)
            return self.refuse(403, "Forbidden")
        if objection := bucket.objection(self.headers):
            return self.refuse(*objection)
        if bucket.on_request(self.command, self.path) or bucket.rng.random() < bucket.failing_share:
            return self.refuse(503, "Service Unavailable")
        if bucket.is_zonal and ("/compose" in self.path or "/rewriteTo/" in self.path):
            return self.refuse(400, "This operation is not supported in a zonal bucket.")
        connection = http.client.HTTPConnection("127.0.0.1", bucket.emulator_port)
        del self.headers["Expect"]
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        return self.answer(response.status, response.getheaders(), response.read())

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = do_HEAD = do_CONNECT = relay

    def refuse(self, status, message):
        self.answer(status, [], self.server.error(status, message).encode())

    def answer(self, status, headers, body):
        self.server.answers[status] += 1
        self.send_response_only(status)
        length = len(body)
        for name, value in headers:
            if name.lower() == "content-length" and self.command == "HEAD":
                length = value
            elif name.lower() not in ("content-length", "connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folder, kind=Bucket):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen(kind.server(port), cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            with kind(port, folder) as proxy:
                threading.Thread(target=proxy.serve_forever, daemon=True).start()
                yield proxy
                proxy.shutdown()
                assert not proxy.strays
        finally:
            server.kill()


@pytest.fixture(params=["gs", pytest.param("s3", marks=pytest.mark.exhaustive)])
def bucket(request, tmp_path, monkeypatch):
    pytest.importorskip({"gs": "gcp_storage_emulator", "s3": "moto"}[request.param])
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_S3")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    with serving(tmp_path, {"gs": Bucket, "s3": S3Bucket}[request.param]) as served:
        yield served
