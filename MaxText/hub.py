"""Files from the Hugging Face hub."""

from pathlib import Path

from MaxText.errors import Refusal


def download(repository: str, name: str, token: str = "") -> Path | None:
    """Returns the local copy of a repository's file, or None if the hub has no such repository or file.

    `token` opens private and gated repositories.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, name, token=token or None))
    except errors.GatedRepoError:
        raise Refusal(f"{repository} is gated. Accept its terms on the hub, and set hf_access_token.") from None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
        return None
    except OSError as error:
        raise Refusal(f"{repository} cannot be downloaded: {type(error).__name__}. Name a local copy.") from None
