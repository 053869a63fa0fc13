"""Every format, read from a bucket on loopback."""

import os
import subprocess
import sys

import pytest

from tests import buckets, kit

bucket = buckets.bucket

_IN_BUCKET = """
import pathlib, sys
from MaxText import storage
from tests.data import samples

folder, url = pathlib.Path(sys.argv[1]), sys.argv[2]
for kind in [*samples.TEXT_FORMATS, "megatron", "litdata", "litdata.zstd", *samples.FLAT_FORMATS]:
    keys, documents = samples.write(folder / kind, kind, 3)
    for path in filter(pathlib.Path.is_file, (folder / kind).rglob("*")):
        storage.write(storage.locate(f"{url}/{path.relative_to(folder)}"), path.read_bytes())
    remote = {key: str(value).replace(str(folder), url) for key, value in keys.items()}
    here, there = (samples.data(folder, num_epoch=1, token_cache=False, **each) for each in (keys, remote))
    assert samples.pairs(samples.until_the_end(there.train)) == samples.pairs_of(documents), kind
    straight = samples.take(here.train, 3)
    assert (samples.take(there.train, 1, states=straight[1][1])[0][0].inputs == straight[2][0].inputs).all(), kind
    assert here.identity == there.identity, kind
    print("read", kind)
"""


@pytest.mark.peer
def test_every_format_in_a_bucket(tmp_path, bucket):
    variables = os.environ | bucket.variables | {"GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
    command = [sys.executable, "-c", _IN_BUCKET, tmp_path, bucket.url]
    done = subprocess.run(command, cwd=kit.ROOT, env=variables, text=True, capture_output=True, timeout=400)
    assert (done.returncode, done.stdout.count("read ")) == (0, 24), done.stderr[-3000:]
