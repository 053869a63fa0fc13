"""Reaches S3, or a store that speaks its protocol.

s3fs finds the endpoint, the region and the credentials as AWS's own tools do. TensorStore would search by rules of its
own, so it is told what s3fs has found.
"""

import functools
import os
import re
import shlex
import sys
import tempfile
import urllib.parse
from pathlib import Path
from typing import Any, NamedTuple

from MaxText.errors import Refusal, RunFailure, passing_cause

SCHEME = "s3://"
LEAST_JOINED_BYTES = 5 * 2**20  # S3 joins nothing to a smaller object.
_PROBE_SETTINGS = {"retries": {"mode": "standard", "total_max_attempts": 3}, "connect_timeout": 4, "read_timeout": 8}
_AWS_ENDPOINT = re.compile(r"https://s3(\.[-a-z0-9]+)?\.amazonaws\.com")
_OWN_CREDENTIALS = {"anon", "key", "password", "profile", "secret", "token", "username"}  # Settings of s3fs.
_CREDENTIALS_ADVICE = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class _Place(NamedTuple):
    """Where a bucket has answered."""

    endpoint: str
    region: str
    is_virtual_host: bool  # The bucket's name is a part of the host's, and not of the path.


_places: dict[str, _Place] = {}


def reach(path: str) -> None:
    """Asks each bucket once whether it is there. Otherwise a missing one would pass for an empty one."""
    bucket, _, key = path.removeprefix(SCHEME).partition("/")
    if bucket in _places:
        return
    check_name(path)
    _configure()
    _places[bucket] = _probe(bucket, key.strip("/"))


def check_name(path: str) -> None:
    """Refuses a path with a host or with credentials, and does not repeat it."""
    if re.search(r"s3://[^/,]*[:@]", path):
        raise Refusal(f"An s3:// path takes a bucket's name, but no host and no credentials. {_CREDENTIALS_ADVICE}.")


def kvstore(path: str) -> dict[str, Any]:
    """Returns TensorStore's name for a path."""
    reach(path)
    bucket, _, key = path.removeprefix(SCHEME).partition("/")
    place = _places[bucket]
    # Not every store has conditional writes, and each file of a checkpoint has one writer.
    spec = {"driver": "s3", "bucket": bucket, "path": key, "aws_region": place.region, "use_conditional_write": False}
    if _AWS_ENDPOINT.fullmatch(place.endpoint):
        return spec
    if place.is_virtual_host:
        return spec | {"bucket": "", "endpoint": place.endpoint.replace("://", f"://{bucket}.", 1)}
    return spec | {"endpoint": place.endpoint}


def tensorstore_credentials() -> dict[str, str]:
    """Returns where TensorStore gets the credentials that s3fs has. It is never handed a secret, since it logs this."""
    if os.environ.get("AWS_ACCESS_KEY_ID"):  # These come first for s3fs too.
        return {"type": "environment"}
    profile = _profile_that_asks_botocore().name
    return {"type": "profile", "profile": "default", "config_file": profile, "credentials_file": os.devnull}


def check_credentials_are_shared() -> None:
    """Refuses credentials that only s3fs would see."""
    if own := sorted(_OWN_CREDENTIALS & _settings().keys()):
        raise Refusal(f"fsspec's settings for s3 have `{own[0]}`, which checkpoints cannot use. {_CREDENTIALS_ADVICE}.")


@functools.cache
def _profile_that_asks_botocore() -> Any:
    """TensorStore runs the profile's program again when the credentials expire."""
    command = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("print_credentials.py"))])
    file = tempfile.NamedTemporaryFile("w", prefix="maxloom-")  # noqa: SIM115 - It lasts as long as the process.
    file.write(f"[default]\ncredential_process = {command}\n")
    file.flush()
    return file


def _settings() -> dict[str, Any]:
    """Returns the settings of every client of s3fs, those that etils and Orbax make included."""
    import fsspec.config

    return fsspec.config.conf.setdefault("s3", {})


def _configure() -> None:
    # Orbax and the other hosts write behind the client's back, so a listing that it remembers goes stale.
    _settings()["use_listings_cache"] = False
    if region := os.environ.get("AWS_REGION"):  # botocore reads only AWS_DEFAULT_REGION.
        _settings().setdefault("client_kwargs", {}).setdefault("region_name", region)
    os.environ["EPATH_USE_TF"] = "false"  # etils prefers TensorFlow where that is installed, which has no S3.


def _probe(bucket: str, key: str) -> _Place:
    """Lists the path itself, since a policy may allow no more than that."""
    import s3fs

    client = s3fs.S3FileSystem(config_kwargs=_settings().get("config_kwargs", {}) | _PROBE_SETTINGS)
    client.retries = 1
    name = SCHEME + bucket
    try:
        meta = client.connect().meta
        name += f" at {urllib.parse.urlsplit(meta.endpoint_url).netloc.rpartition('@')[2]}"
        answer = client.call_s3("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", MaxKeys=1)
    except Exception as error:  # botocore, aiohttp and s3fs share no base class.
        raise _explained(error, name) from None
    if certificates := client.session.get_config_variable("ca_bundle"):
        os.environ.setdefault("TENSORSTORE_CA_BUNDLE", certificates)
    region = answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region") or meta.region_name
    is_virtual_host = (meta.config.s3 or {}).get("addressing_style") == "virtual"
    return _Place(meta.endpoint_url.rstrip("/"), region.replace("aws-global", "us-east-1"), is_virtual_host)


def _explained(error: Exception, name: str) -> Exception:
    """A store's own text may quote the request with its token, so only its code is passed on."""
    from botocore import exceptions

    answer = error.__cause__
    code = answer.response["Error"].get("Code") if isinstance(answer, exceptions.ClientError) else None
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return Refusal(f"There are no credentials for {name}. {_CREDENTIALS_ADVICE}.")
    if isinstance(error, FileNotFoundError):
        return Refusal(f"There is no bucket {name}. Create it, or check its name and AWS_ENDPOINT_URL.")
    if isinstance(error, PermissionError):
        return Refusal(f"{name} refuses the credentials ({code}). {_CREDENTIALS_ADVICE}, with the right to list it.")
    if isinstance(error, exceptions.SSLError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Refusal(f"{name} has no trusted certificate. Check AWS_ENDPOINT_URL, or set AWS_CA_BUNDLE.")
    if passing_cause(answer or error) or isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return RunFailure(f"{name} does not answer. Check AWS_ENDPOINT_URL, and run the same command again.")
    reason = code or re.sub(r"//\S*@", "//", " ".join(str(error).split()))[:200].rstrip(".")
    return Refusal(f"{name} cannot be used: {reason}. Check its name, AWS_ENDPOINT_URL, AWS_REGION and AWS_PROFILE.")
