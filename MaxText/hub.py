"""Files from the Hugging Face hub."""

import dataclasses
import errno
import functools
import random
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from MaxText import console
from MaxText.errors import Refusal, RunFailure, passing_cause

Result = TypeVar("Result")
_SECONDS_BEFORE_EACH_RETRY = (1, 3, 9)
_MOST_RATE_LIMIT_WAITS = 12  # The hub counts requests in windows of five minutes, and a large pod may need several.
_EXPIRED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.GONE)


@dataclasses.dataclass
class RemoteFile:
    """A file on the hub, at one commit, of which parts can be read without a download.

    The hub counts each request for `url` against its rate limit, and answers with a signed address in its storage.
    So the parts are read from that address, for as long as it is valid.
    """

    url: str
    size: int
    token: str = dataclasses.field(default="", repr=False)
    address: str = dataclasses.field(default="", repr=False)
    _renewing: threading.Lock = dataclasses.field(default_factory=threading.Lock, repr=False, compare=False)

    def read(self, start: int, stop: int) -> bytes:
        return _retrying(functools.partial(self._request, start, stop), self.url) if stop > start else b""

    def _request(self, start: int, stop: int) -> bytes:
        address = self.address
        content = self._get(address, start, stop) if address else None
        if content is not None:
            return content
        with self._renewing:  # Many threads find the address expired at once, and one asks for another.
            if self.address == address:
                self.address = _metadata(self.url, self.token).location
        content = self._get(self.address, start, stop)
        if content is None:
            raise Refusal(f"{self.url} cannot be read: its storage denies access.")
        return content

    def _get(self, address: str, start: int, stop: int) -> bytes | None:
        """Returns None if the address has expired. The token goes to the hub alone."""
        from huggingface_hub import utils

        is_hub = urlsplit(address).netloc == urlsplit(self.url).netloc
        headers = utils.build_hf_headers(token=(self.token or None) if is_hub else False)
        headers["Range"] = f"bytes={start}-{stop - 1}"
        with utils.get_session().stream("GET", address, headers=headers, follow_redirects=True, timeout=60) as response:
            if response.status_code in _EXPIRED:
                return None
            response.raise_for_status()
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise Refusal(f"{self.url} cannot be read in parts.")
            return response.read()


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
        return Path(_retrying(lambda: hf_hub_download(model, name, revision=revision, token=token or None), repository))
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
        url = hf_hub_url(model, name, revision=revision)
        found = _retrying(lambda: _metadata(url, token), repository)
        pinned = hf_hub_url(model, name, revision=found.commit_hash)
        file = RemoteFile(pinned, found.size or 0, token, pinned if found.location == url else found.location)
        file.read(0, 1)
        return file
    except RunFailure:
        raise
    except Refusal as refusal:
        console.warn_once(f"{refusal} It is downloaded whole.")
    except Exception:  # `download` tells what is missing or forbidden, and knows what to do without a network.
        pass
    return download(repository, name, token)


def _with_revision(repository: str) -> tuple[str, str | None]:
    model, _, revision = repository.partition("@")
    return model, revision or None


def _metadata(url: str, token: str) -> Any:
    from huggingface_hub import get_hf_file_metadata

    return get_hf_file_metadata(url, token or None)


def _retrying(request: Callable[[], Result], what: str) -> Result:
    """The library reports a hub that is in trouble as a missing file, and a model would load without that file."""
    pauses = list(_SECONDS_BEFORE_EACH_RETRY)
    waits_left = _MOST_RATE_LIMIT_WAITS
    while True:
        try:
            return request()
        except Exception as error:  # The HTTP library's errors are not all `OSError`s.
            cause = passing_cause(error.__cause__ or error)
            if cause is None or _has_no_network(cause):
                raise
        seconds = _seconds_until_allowed(cause)
        if seconds is not None and waits_left:
            waits_left -= 1
            console.warn_once(f"The hub's rate limit is reached, so {what} waits. hf_access_token raises the limit.")
            time.sleep(seconds * random.SystemRandom().uniform(1, 1.1) + 0.5)  # The hosts should not return at once.
        elif pauses:
            console.warn(f"The hub did not answer for {what}. Trying again in {pauses[0]} s.")
            time.sleep(pauses.pop(0))
        else:
            raise RunFailure(
                f"The hub does not answer for {what}. Try again, name a local copy, or set HF_HUB_OFFLINE=1."
            )


def _seconds_until_allowed(cause: BaseException) -> int | None:
    """Returns how long an answer of 429 asks to wait, if it says."""
    from huggingface_hub.utils import parse_ratelimit_headers

    response: Any = getattr(cause, "response", None)
    if getattr(response, "status_code", None) != HTTPStatus.TOO_MANY_REQUESTS:
        return None
    if limit := parse_ratelimit_headers(response.headers):
        return limit.reset_in_seconds
    stated = response.headers.get("Retry-After", "")
    return int(stated) if stated.isdecimal() else None


def _has_no_network(cause: BaseException) -> bool:
    """Without any network, the files on this host are all that there is."""
    return isinstance(cause, ConnectionRefusedError) or getattr(cause, "errno", None) == errno.ENETUNREACH
