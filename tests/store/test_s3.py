"""What only S3 has: its settings, its credentials and its limits. test_bucket.py trains in it."""

import os
import socket
import subprocess
import sys

import pytest

from MaxText import storage
from MaxText.errors import Refusal
from tests import buckets, kit

pytestmark = [pytest.mark.peer, pytest.mark.parametrize("bucket", ["s3"], indirect=True)]

LOCATE = """
from MaxText import errors, storage
try:
    storage.locate(sys.argv[1])
except errors.MaxloomError as error:
    print(error.exit_code, error)
"""
SAVE_AND_READ = """
import jax.numpy as jnp
from MaxText import pyconfig, storage
from MaxText.store import arrays, trees
for use_ocdbt in (True, False):
    items = storage.locate(f"s3://looms/a b+ü/{use_ocdbt}/items")
    keys = pyconfig.load(pyconfig.Request(overrides={"checkpoint_storage_use_ocdbt": use_ocdbt})).checkpoint
    pending = arrays.PendingWrite(items, {f"leaf{n}": jnp.arange(999) + n for n in range(9)}, keys)
    pending.wait()
    pending.finish()
    print(sum(int(leaf.sum()) for leaf in trees.restore(items, trees.stored_shapes(items)).values()))
"""
BY_HOST_NAME = """
import contextlib, tensorstore
from MaxText.storage import s3
s3.reach("s3://looms")  # Under an IP address, botocore keeps the bucket in the path.
place = s3._places["looms"]
s3._places["looms"] = place._replace(endpoint=place.endpoint.replace("127.0.0.1", "localhost"))
context = tensorstore.Context({"aws_credentials": s3.tensorstore_credentials()})
with contextlib.suppress(ValueError):  # The proxy notes the request, and refuses it.
    tensorstore.KvStore.open(s3.kvstore("s3://looms/run/"), context=context).result().read("file").result()
"""
FILES = """
from MaxText import storage
root = storage.locate("s3://looms")
for size in (10, 5 * 2**20):
    path = root / f"log{size}"
    storage.write(path, b"a" * size)
    for _ in range(2):  # As after an answer that was lost.
        storage.append(path, b"weft", size)
    assert storage.read(path) == b"a" * size + b"weft"
ranges = [(0, 0), (3, 3), (0, 2), (9, 12), (12, None), (12, 99), (14, None), (20, 30)]
for start, stop in ranges:
    assert storage.read_range("s3://looms/log10", start, stop) == (b"a" * 10 + b"weft")[start:stop], (start, stop)
before = storage.stat("s3://looms/log10")
assert storage.find("s3://looms/log1*") == {"s3://looms/log10": before}
storage.write(root / "log10", b"b" * 14)
assert storage.stat("s3://looms/log10") != before
storage.remove(root)
"""


def python(bucket, code, *arguments, **changes):
    """Runs the code with the bucket's variables. A change to None removes one."""
    variables = {name: value for name, value in (os.environ | bucket.variables | changes).items() if value is not None}
    command = [sys.executable, "-c", f"import sys\n{code}", *arguments]
    done = subprocess.run(command, cwd=kit.ROOT, env=variables, text=True, capture_output=True, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    assert buckets.SECRET not in done.stdout + done.stderr
    return done.stdout


def test_a_bucket_that_cannot_be_used_gets_one_line(bucket):
    with socket.create_server(("127.0.0.1", 0)) as free:
        dead = f"127.0.0.1:{free.getsockname()[1]}"
    cases = [
        ("s3://lomos/x", {}, "2 There is no bucket s3://lomos at 127.0.0.1:"),
        ("s3://looms/x", {"AWS_ACCESS_KEY_ID": "other"}, "refuses the credentials (InvalidAccessKeyId)"),
        ("s3://looms/x", {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "2 There are no credentials"),
        ("s3://looms/x", {"AWS_PROFILE": "typo"}, "2 s3://looms cannot be used: The config profile (typo)"),
        ("s3://looms/x", {"AWS_ENDPOINT_URL": f"http://{dead}"}, f"1 s3://looms at {dead} does not answer"),
        (f"s3://me:{buckets.SECRET}@looms/x", {}, "2 An s3:// path takes a bucket's name"),
    ]
    for path, changes, message in cases:
        [line] = python(bucket, LOCATE, path, **changes).splitlines()
        assert message in line
    assert not bucket.files.exists("lomos")


def test_the_proxy_stops_a_request_for_another_address(bucket):
    """This shows that the fixture's check for other addresses can fail."""
    python(bucket, LOCATE, "s3://looms/x", AWS_ENDPOINT_URL="http://127.0.0.2:9")
    assert bucket.strays
    bucket.strays.clear()


@pytest.mark.parametrize("token", ["", pytest.param("for-a-while", marks=pytest.mark.exhaustive)])
def test_tensorstore_follows_a_profile_in_the_config_files(bucket, token):
    if token and os.environ.get("MINIO"):
        pytest.skip("MinIO takes no token that it has not issued")
    folder = bucket.folder / ".aws"
    folder.mkdir()
    endpoint = bucket.variables["AWS_ENDPOINT_URL"]
    (folder / "config").write_text(
        f"[profile mill]\nregion = {buckets.REGION}\nservices = own\n"
        f"[services own]\ns3 =\n  endpoint_url = {endpoint}/\n"
    )
    (folder / "credentials").write_text(
        "[default]\naws_access_key_id = other\naws_secret_access_key = other\n"
        f"[mill]\naws_access_key_id = {buckets.KEY}\naws_secret_access_key = {buckets.SECRET}\n"
        + (f"aws_session_token = {token}\n" if token else "")
    )
    unset = dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    total = sum(range(999)) * 9 + 999 * sum(range(9))
    assert python(bucket, SAVE_AND_READ, AWS_PROFILE="mill", **unset).split() == [str(total)] * 2
    assert not bucket.answers[403] and not bucket.answers[501]


def test_tensorstore_puts_the_bucket_into_the_hosts_name_if_the_profile_says_so(bucket):
    (bucket.folder / ".aws").mkdir()
    (bucket.folder / ".aws" / "config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    python(bucket, BY_HOST_NAME)
    assert bucket.strays == [f"http://looms.localhost:{bucket.server_port}/run/file"]
    bucket.strays.clear()


def test_appends_ranges_and_removal_are_as_on_a_disk(bucket):
    requests = []
    bucket.on_request = lambda method, path: requests.append(path)
    python(bucket, FILES)
    assert {path.partition("?")[0] for path in requests if "partNumber" in path} == {f"/looms/log{5 * 2**20}"}
    assert bucket.files.ls("looms") == []  # The bucket itself stays.


def test_a_missing_extra_is_named(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(Refusal, match="s3 extra. Install it with: pip install s3fs"):
        storage.locate(bucket.url)
