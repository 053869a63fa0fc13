"""The files of a Hugging Face model, in a folder or on the hub."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from MaxText import hub
from MaxText.errors import Refusal

CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 4 * 2**30
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


@dataclasses.dataclass(frozen=True)
class Source:
    """A Hugging Face model. A file on the hub is downloaded when it is first asked for."""

    location: str  # A folder, or hf://owner/name.
    token: str = dataclasses.field(default="", repr=False)

    def config(self) -> dict[str, Any]:
        """Returns the fields of config.json."""
        fields = self._json(CONFIG)
        if fields is None:
            raise Refusal(
                f"There is no checkpoint or model at {self.location.removeprefix('hf://')}, here or on the hub. "
                "Check the name and the network; a private model needs hf_access_token."
            )
        return fields

    def tokenizer_keys(self) -> dict[str, Any]:
        """Returns the keys that name the model's tokenizer, if it has one, with BOS as `transformers` adds it."""
        tokenizer = self._json("tokenizer.json")
        if tokenizer is None:
            return {"tokenizer_path": self.location} if self._file("tokenizer.model") else {}
        by_template = '"single": [{"SpecialToken"' in json.dumps(tokenizer.get("post_processor"))
        by_setting = (self._json("tokenizer_config.json") or {}).get("add_bos_token")
        return {"tokenizer_path": self.location, "add_bos": bool(by_template or by_setting)}

    def tensors(self) -> dict[str, Any]:
        """Returns the open file of each tensor, by the tensor's name. Nothing is read until it is asked for."""
        index = self._json(_INDEX)
        names = sorted(set(index["weight_map"].values())) if index else [_WEIGHTS]
        opened: dict[str, Any] = {}
        for name in names:
            path = self._file(name)
            if path is None:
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
        """Returns the object in a JSON file, or None if the model has no such file."""
        path = self._file(name)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise Refusal(f"{name} of {self.location} is not valid JSON: {error}.") from None
        if not isinstance(content, dict | None):
            raise Refusal(f"{name} of {self.location} should hold a JSON object.")
        return content

    def _file(self, name: str) -> Path | None:
        if not self.location.startswith("hf://"):
            path = Path(self.location) / name
            return path if path.is_file() else None
        return hub.download(self.location.removeprefix("hf://").strip("/"), name, self.token)


def find(path: str, token: str = "") -> Source | None:
    """Returns the Hugging Face model that a path names, or None if it names something else.

    A bare owner/name is taken for a model on the hub only if there is no local folder `owner`.
    """
    if path.startswith("hf://"):
        return Source(path, token)
    folder = Path(path).expanduser()
    if (folder / CONFIG).is_file():
        return Source(str(folder))
    if _HUB_NAME.fullmatch(path) and not folder.parent.exists():
        return Source(f"hf://{path}", token)
    return None


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes safetensors files, with an index if there are several. One file's tensors are in memory at a time."""
    shards: list[list[str]] = []  # The names of the tensors in each file.
    total_bytes = 0
    for shard in _shards(tensors):
        safetensors.numpy.save_file(shard, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(shard))
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()

    # The files get their names last, since those hold the number of files.
    if len(shards) == 1:
        (folder / "0").rename(folder / _WEIGHTS)
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file_name = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(index)).rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    content = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    (folder / _INDEX).write_text(json.dumps(content, indent=2))


def _shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    """Yields the tensors in groups of at most `_SHARD_BYTES`. A larger tensor makes a group of its own."""
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard = {}
            size = 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
