"""Files from the Hugging Face hub. Its library repeats a request that fails, and waits out the rate limit."""

import contextlib
import dataclasses
import errno
import functools
import threading
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from MaxText import console
from MaxText.errors import Refusal, RunFailure, passing_cause

_EXPIRED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.GONE)


@dataclasses.dataclass
class RemoteFile:
    """A file on the hub, at one commit, of which parts can be read without a download.

    The hub counts each request for `url` against its rate limit, and answers with a signed address in its storage.
    So the parts are read from that address, for as long as it is valid.
    """

    url: str
    size: int
    token: str = dataclasses.field(repr=False)
    address: str = dataclasses.field(repr=False)
    _renewing: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False, compare=False)

    def read(self, start: int, stop: int) -> bytes:
        if stop <= start:
            return b""
        from huggingface_hub.utils import http_backoff

        address = self.address
        with _outage_as_failure(self.url):
            response = http_backoff("GET", address, **self._request(address, start, stop))
            if response.status_code in _EXPIRED:
                with self._renewing:  # Many threads find the address expired at once, and one asks for another.
                    if self.address == address:
                        self.address = _metadata(self.url, self.token).location
                response = http_backoff("GET", self.address, **self._request(self.address, start, stop))
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            raise Refusal(f"{self.url} cannot be read: its storage answers with status {response.status_code}.")
        return response.content

    def has_parts(self) -> bool:
        """Returns whether the storage serves a range. One that would send the whole file is not waited for."""
        from huggingface_hub.utils import http_stream_backoff

        with http_stream_backoff("GET", self.address, **self._request(self.address, 0, 1)) as response:
            return response.status_code == HTTPStatus.PARTIAL_CONTENT

    def _request(self, address: str, start: int, stop: int) -> dict[str, Any]:
        """Returns the options of a request for a range. The token goes to the hub alone."""
        from huggingface_hub.utils import build_hf_headers

        is_hub = urlsplit(address).netloc == urlsplit(self.url).netloc
        headers = build_hf_headers(token=(self.token or None) if is_hub else False)
        return {"headers": headers | {"Range": f"bytes={start}-{stop - 1}"}, "follow_redirects": True, "timeout": 60}


def forget() -> None:
    """Lets the next command see the hub as it is then. Within one command, each file is asked for once."""
    download.cache_clear()
    locate.cache_clear()


@functools.cache
def download(repository: str, name: str, token: str = "") -> Path | None:
    """Returns the local copy of a repository's file, or None if the hub has no such repository or file.

    `repository` may end in @REVISION. `token` opens private and gated repositories.
    """
    from huggingface_hub import errors, hf_hub_download

    model, revision = _with_revision(repository)
    try:
        with _outage_as_failure(repository):
            return Path(hf_hub_download(model, name, revision=revision, token=token or None))
    except errors.GatedRepoError:
        raise Refusal(f"{model} is gated. Accept its terms on the hub, and set hf_access_token.") from None
    except errors.RevisionNotFoundError:
        raise Refusal(f"{model} has no revision {revision} on the hub. Name another, or a local copy.") from None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
    except OSError as error:
        raise Refusal(f"{repository} cannot be downloaded: {type(error).__name__}. Name a local copy.") from None


@functools.cache
def locate(repository: str, name: str, token: str = "") -> Path | RemoteFile | None:
    """As `download`, but a file that is not on this host yet stays on the hub."""
    from huggingface_hub import constants, hf_hub_url, try_to_load_from_cache

    model, revision = _with_revision(repository)
    if constants.HF_HUB_OFFLINE or isinstance(try_to_load_from_cache(model, name, revision=revision), str):
        return download(repository, name, token)
    try:
        with _outage_as_failure(repository):
            url = hf_hub_url(model, name, revision=revision)
            found = _metadata(url, token)
            pinned = hf_hub_url(model, name, revision=found.commit_hash)
            file = RemoteFile(pinned, found.size or 0, token, pinned if found.location == url else found.location)
            if file.has_parts():
                return file
        console.warn_once(f"{pinned} cannot be read in parts. It is downloaded whole.")
    except RunFailure:
        raise
    except Exception:  # `download` tells what is missing or forbidden, and knows what to do without a network.
        pass
    return download(repository, name, token)


def _with_revision(repository: str) -> tuple[str, str | None]:
    model, _, revision = repository.partition("@")
    return model, revision or None


def _metadata(url: str, token: str) -> Any:
    from huggingface_hub import get_hf_file_metadata

    return get_hf_file_metadata(url, token or None, retry_on_errors=True)


@contextlib.contextmanager
def _outage_as_failure(what: str) -> Iterator[None]:
    """After its retries, the library reports a hub in trouble as a missing file. A model would load without it."""
    try:
        yield
    except Exception as error:  # The HTTP library's errors are not all `OSError`s.
        cause = passing_cause(error.__cause__ or error)
        if cause is None or _has_no_network(cause):
            raise
        raise RunFailure(
            f"The hub does not answer for {what}. Try again, name a local copy, or set HF_HUB_OFFLINE=1."
        ) from None


def _has_no_network(cause: BaseException) -> bool:
    """Without any network, the files on this host are all that there is."""
    return isinstance(cause, ConnectionRefusedError) or getattr(cause, "errno", None) == errno.ENETUNREACH
