"""gs:// paths, against an emulator on loopback."""

import json
import os
import socket
import subprocess
import sys
import time

import pytest

from tests import kit, mishaps

pytestmark = pytest.mark.peer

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


@pytest.fixture
def emulator(tmp_path):
    pytest.importorskip("gcp_storage_emulator")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([sys.executable, "-c", SERVE, str(port)], cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_data_checkpoints_and_metrics_live_in_a_bucket(run, unbroken, emulator):
    bucket = pytest.importorskip("gcsfs").GCSFileSystem(token="anon", endpoint_url=emulator, use_listings_cache=False)
    bucket.pipe_file("looms/data/corpus.jsonl", run.corpus.read_bytes())
    variables = {"STORAGE_EMULATOR_HOST": emulator, "TENSORSTORE_GCS_HTTP_URL": emulator}
    variables |= {"FSSPEC_GCS": json.dumps({"token": "anon"}), "no_proxy": "127.0.0.1", "HOME": os.fspath(run.folder)}
    variables["GOOGLE_AUTH_TOKEN_FOR_TESTING"] = "none"  # TensorStore then looks for no credentials.
    place = {"base_output_directory": "gs://looms/runs", "run_name": "run"}
    keys = run.keys(
        grain_train_files="gs://looms/data/*.jsonl", token_cache=True, max_num_checkpoints_to_keep=3, **place
    )
    keys |= {"gcs_metrics": True, "save_config_to_gcs": True, "enable_tensorboard": True}

    def maxloom(command, keys):
        return kit.finish(kit.start(command, *kit.arguments(keys), env=variables, cwd=run.folder))

    def names(folder):
        return {
            name.removeprefix(f"looms/runs/run/{folder}").split("/")[0]
            for name in bucket.find(f"looms/runs/run/{folder}")
        }

    maxloom("train", keys)
    assert names("checkpoints/") == {"2", "4", "5"}
    sizes = bucket.du("looms/runs/run/checkpoints/4", total=False)
    largest = max(sizes, key=sizes.get)
    bucket.pipe_file(largest, bytes(64) + bucket.cat_file(largest)[64:])
    bucket.rm_file("looms/runs/run/checkpoints/5/checksums.json")

    output = maxloom("train", keys)
    assert "half-written" in output and "does not match its checksum" in output and "resuming at step 3" in output
    assert names("checkpoints/set_aside/") == {"4-1", "5-1"}
    maxloom("report", place)
    assert names("") >= {"config.yml", "tokenizer", "tensorboard", "report.html"} and "lease.json" not in names("")
    assert not list(run.folder.glob("gs:*"))
    for name in bucket.find("looms/runs/run"):
        (copy := run.path / name.removeprefix("looms/runs/run/")).parent.mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            copy.write_bytes(bucket.cat_file(name))
    assert run.metric() == unbroken.metric() and len(run.events("start")) == 2
    pieces = "".join(piece.read_text() for piece in sorted((run.path / "metrics").iterdir()))
    assert pieces == (run.path / "metrics.jsonl").read_text()
    kit.assert_close(mishaps.arrays(run.checkpoint(5)), mishaps.arrays(unbroken.checkpoint(5)), 0)
