"""Every format, read from an emulated bucket."""

import os
import socket
import subprocess
import sys

import pytest

from tests import kit

_IN_BUCKET = """
import pathlib, sys
import fsspec
from gcp_storage_emulator.server import create_server
from tests.data import samples

folder, server = pathlib.Path(sys.argv[1]), create_server("127.0.0.1", int(sys.argv[2]), True, "corpus")
server.start()
try:
    for kind in [*samples.TEXT_FORMATS, "megatron", "litdata", "litdata.zstd", *samples.FLAT_FORMATS]:
        keys, documents = samples.write(folder / kind, kind, 3)
        for path in filter(pathlib.Path.is_file, (folder / kind).rglob("*")):
            fsspec.filesystem("gcs").pipe_file(f"corpus/{path.relative_to(folder)}", path.read_bytes())
        remote = {key: str(value).replace(str(folder), "gs://corpus") for key, value in keys.items()}
        here, there = (samples.data(folder, num_epoch=1, token_cache=False, **each) for each in (keys, remote))
        assert samples.pairs(samples.until_the_end(there.train)) == samples.pairs_of(documents), kind
        straight = samples.take(here.train, 3)
        assert (samples.take(there.train, 1, states=straight[1][1])[0][0].inputs == straight[2][0].inputs).all(), kind
        assert here.identity == there.identity, kind
        print("read", kind)
finally:
    server.stop()
"""


@pytest.mark.peer
def test_every_format_in_a_bucket(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GCS": '{"token": "anon"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }
    command = [sys.executable, "-c", _IN_BUCKET, tmp_path, str(port)]
    done = subprocess.run(
        command, cwd=kit.ROOT, env=os.environ | variables, text=True, capture_output=True, timeout=200
    )
    assert (done.returncode, done.stdout.count("read ")) == (0, 24), done.stderr[-3000:]
