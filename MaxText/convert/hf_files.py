"""The files of a Hugging Face model, in a folder or on the hub."""

import dataclasses
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from MaxText.errors import Refusal

CONFIG = "config.json"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD_BYTES = 4 * 2**30
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


@dataclasses.dataclass(frozen=True)
class Source:
    location: str  # A folder, or hf://owner/name.
    token: str = dataclasses.field(default="", repr=False)

    def config(self) -> dict[str, Any]:
        if (fields := self._json(CONFIG)) is None:
            raise Refusal(
                f"There is no checkpoint or model at {self.location.removeprefix('hf://')}, here or on the hub. "
                "Check the name and the network; a private model needs hf_access_token."
            )
        return fields

    def tokenizer_keys(self) -> dict[str, Any]:
        """Names the model's tokenizer, if it has one, with BOS as `transformers` would add it."""
        if (tokenizer := self._json("tokenizer.json")) is None:
            return {"tokenizer_path": self.location} if self._file("tokenizer.model") else {}
        by_template = '"single": [{"SpecialToken"' in json.dumps(tokenizer.get("post_processor"))
        by_setting = (self._json("tokenizer_config.json") or {}).get("add_bos_token")
        return {"tokenizer_path": self.location, "add_bos": bool(by_template or by_setting)}

    def tensors(self) -> dict[str, Any]:
        """The open file of each tensor. Nothing is read until it is asked for."""
        index = self._json(_INDEX)
        opened: dict[str, Any] = {}
        for name in sorted(set(index["weight_map"].values())) if index else [_WEIGHTS]:
            if not (path := self._file(name)):
                raise Refusal(
                    f"{self.location} has no {name}. Only safetensors files are read: "
                    "fetch it again, or save the model with save_pretrained."
                )
            try:
                file = safetensors.safe_open(path, "numpy")
            except safetensors.SafetensorError as error:
                raise Refusal(f"{path} is damaged: {error}. Fetch it again.") from None
            opened |= dict.fromkeys(file.keys(), file)
        return opened

    def _json(self, name: str) -> Any:
        try:
            content = json.loads(path.read_bytes()) if (path := self._file(name)) else None
        except ValueError as error:
            raise Refusal(f"{name} of {self.location} is not valid JSON: {error}.") from None
        if not isinstance(content, dict | None):
            raise Refusal(f"{name} of {self.location} should hold a JSON object.")
        return content

    def _file(self, name: str) -> Path | None:
        if not self.location.startswith("hf://"):
            return path if (path := Path(self.location) / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        repository = self.location.removeprefix("hf://").strip("/")
        try:
            return Path(hf_hub_download(repository, name, token=self.token or None))
        except errors.GatedRepoError:
            raise Refusal(f"{repository} is gated. Accept its terms on the hub, and set hf_access_token.") from None
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError):
            return None
        except OSError as error:
            raise Refusal(f"{repository} cannot be downloaded: {type(error).__name__}. Name a local copy.") from None


def find(path: str, token: str = "") -> Source | None:
    """The model at `path`, unless that is something else. A bare owner/name counts where no such folder exists."""
    if path.startswith("hf://"):
        return Source(path, token)
    if (Path(path).expanduser() / CONFIG).is_file():
        return Source(str(Path(path).expanduser()))
    return Source(f"hf://{path}", token) if _HUB_NAME.fullmatch(path) and not Path(path).parent.exists() else None


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Holds one file's tensors in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        safetensors.numpy.save_file(pending, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(held.nbytes for held in pending.values()) + tensor.nbytes > _SHARD_BYTES:
            flush()
        pending[name], total = tensor, total + tensor.nbytes
    flush()
    files: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = _WEIGHTS if len(shards) == 1 else f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(index)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
