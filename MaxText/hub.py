"""Files from the Hugging Face hub."""

import dataclasses
import errno
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import TypeVar

from MaxText import console
from MaxText.errors import Refusal, RunFailure, passing_cause

Result = TypeVar("Result")
_SECONDS_BEFORE_EACH_RETRY = (1, 3, 9)


@dataclasses.dataclass(frozen=True)
class RemoteFile:
    """A file on the hub, at one commit, of which parts can be read without a download."""

    url: str
    size: int
    token: str = dataclasses.field(default="", repr=False)

    def read(self, start: int, stop: int) -> bytes:
        from huggingface_hub import utils

        def request() -> bytes:
            headers = utils.build_hf_headers(token=self.token or None) | {"Range": f"bytes={start}-{stop - 1}"}
            with utils.get_session().stream(
                "GET", self.url, headers=headers, follow_redirects=True, timeout=60
            ) as response:
                response.raise_for_status()
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    raise Refusal(f"{self.url} cannot be read in parts.")
                return response.read()

        return _retrying(request, self.url) if stop > start else b""


def download(repository: str, name: str, token: str = "") -> Path | None:
    """Returns the local copy of a repository's file, or None if the hub has no such repository or file.

    `token` opens private and gated repositories.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(_retrying(lambda: hf_hub_download(repository, name, token=token or None), repository))
    except errors.GatedRepoError:
        raise Refusal(f"{repository} is gated. Accept its terms on the hub, and set hf_access_token.") from None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
    except OSError as error:
        raise Refusal(f"{repository} cannot be downloaded: {type(error).__name__}. Name a local copy.") from None


def locate(repository: str, name: str, token: str = "") -> Path | RemoteFile | None:
    """As `download`, but a file that is not on this host yet stays on the hub."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if constants.HF_HUB_OFFLINE or isinstance(try_to_load_from_cache(repository, name), str):
        return download(repository, name, token)
    try:
        found = _retrying(lambda: get_hf_file_metadata(hf_hub_url(repository, name), token or None), repository)
        file = RemoteFile(hf_hub_url(repository, name, revision=found.commit_hash), found.size or 0, token)
        file.read(0, 1)
        return file
    except RunFailure:
        raise
    except Refusal as refusal:
        console.warn_once(f"{refusal} It is downloaded whole.")
    except Exception:  # `download` tells what is missing or forbidden, and knows what to do without a network.
        pass
    return download(repository, name, token)


def _retrying(request: Callable[[], Result], what: str) -> Result:
    """The library reports a hub that is in trouble as a missing file, and a model would load without that file."""
    for seconds in (*_SECONDS_BEFORE_EACH_RETRY, None):
        try:
            return request()
        except Exception as error:  # The HTTP library's errors are not all `OSError`s.
            cause = passing_cause(error.__cause__ or error)
            if cause is None or _has_no_network(cause):
                raise
            if seconds is not None:
                console.warn(f"The hub did not answer for {what}. Trying again in {seconds} s.")
                time.sleep(seconds)
    raise RunFailure(f"The hub does not answer for {what}. Try again, name a local copy, or set HF_HUB_OFFLINE=1.")


def _has_no_network(cause: BaseException) -> bool:
    """Without any network, the files on this host are all that there is."""
    return isinstance(cause, ConnectionRefusedError) or getattr(cause, "errno", None) == errno.ENETUNREACH
