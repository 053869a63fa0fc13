"""Where token caches, and what else is made from the data, are kept."""

from pathlib import Path

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.pyconfig import Config


def cache_root(config: Config) -> Path:
    """Returns the folder of the token caches. It is always local, since they are mapped into memory."""
    folder = config.data.token_cache_dir
    if storage.is_remote(folder):
        raise Refusal(f"token_cache_dir={folder} cannot be mapped into memory. Name a local or mounted folder.")
    if not folder:
        runs = config.run.base_output_directory
        folder = f"{'~/.cache/maxloom' if storage.is_remote(runs) else runs}/token_cache"
    return Path(folder).expanduser().resolve()
