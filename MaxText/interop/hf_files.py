"""The files of a Hugging Face model, in a folder or on the hub."""

import dataclasses
import functools
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from etils import epath

from MaxText import console, hub, storage
from MaxText.errors import Refusal
from MaxText.interop import hf_config
from MaxText.interop.hf_tensors import Tensors, WeightsFile
from MaxText.model.families.hf import Architecture
from MaxText.parallel import hosts

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD_BYTES = 4 * 2**30
_FP8_BLOCK = (128, 128)  # If the config does not say.
# The tensors of a multimodal model that read images and sound, or project those to the text model's width.
_TOWER = re.compile(r"(model\.)?\w*(vision|visual|audio|projector)\w*\.")
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*")


@dataclasses.dataclass(frozen=True)
class Source:
    """A Hugging Face model. A file on the hub is downloaded when it is first asked for, but not a pod's weights."""

    location: str  # A folder, on a disk or in a bucket, or hf://owner/name, perhaps with @revision.
    token: str = dataclasses.field(default="", repr=False)

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The fields of config.json. As in `transformers`, a stored head that differs from the embedding is untied."""
        fields = self._stated_config
        theirs = hf_config.read(fields)
        if theirs.keys["logits_via_embedding"] and self._has_own_head(theirs.architecture):
            console.warn_once(f"{self.location} says tie_word_embeddings=true, but its head differs. It stays untied.")
            return fields | {"tie_word_embeddings": False}
        return fields

    @property
    def is_multimodal(self) -> bool:
        """Whether `config` describes only the text part of the model."""
        return hf_config.multimodal(self.whole_config) is not None

    @property
    def commit(self) -> str | None:
        """The commit that a model on the hub is read at. The library keeps files in a folder of that name."""
        config = self.file(CONFIG) if self._repository else None
        return config.parent.name if config else None

    def generation_config(self) -> dict[str, Any] | None:
        """Returns the fields of generation_config.json, if there is one."""
        return self.json(GENERATION_CONFIG)

    def tensors(self) -> Tensors:
        """Returns the model's tensors. None is read until it is asked for. All hosts must call this together."""
        # A pod's hosts would each fetch the whole model, which may not even fit their disks.
        is_alone = hosts.place()[1] == 1
        tensors = self._open(self._weight_map().values(), may_download=is_alone)
        tensors.are_read_together = not is_alone and any(hosts.gather(tensors.is_remote))
        return tensors

    def towers(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each tensor of a multimodal model that is not its text model's. One host may call this alone."""
        file_names = [file for name, file in self._weight_map().items() if not name or is_tower(name)]
        tensors = self._open(file_names, may_download=False)
        for name in filter(is_tower, tensors.names):
            if fault := tensors.fault(name):
                raise Refusal(f"{name} of {self.location} cannot be read: it is {fault}. Use unquantized weights.")
            yield name, tensors.read(name)

    @property
    def is_adapter_alone(self) -> bool:
        return not self.file(CONFIG) and self.adapter_config() is not None

    def adapter_config(self) -> dict[str, Any] | None:
        """Returns the fields of PEFT's adapter_config.json, if there is one."""
        return self.json(ADAPTER_CONFIG)

    def adapter_tensors(self) -> Tensors:
        file = self._weights_file(ADAPTER_WEIGHTS, may_download=True)
        if file is None:
            raise Refusal(f"{self.location} has no {ADAPTER_WEIGHTS}. Save the adapter with save_pretrained.")
        return Tensors([file])

    @functools.cached_property
    def whole_config(self) -> dict[str, Any]:
        """The fields of config.json as they stand there."""
        fields = self.json(CONFIG)
        if fields is None:
            raise Refusal(
                f"There is no checkpoint or model at {self.location.removeprefix('hf://')}, here or on the hub. "
                "Check the name and the network; a private model needs hf_access_token."
            )
        return fields

    @functools.cached_property
    def _stated_config(self) -> dict[str, Any]:
        return hf_config.text_model(self.whole_config)

    def _weight_map(self) -> dict[str, str]:
        """Returns the file of each tensor, by the index. A single file is under the name "".

        As in `transformers`, a single file beats an index, which an earlier save in shards may have left.
        """
        name = self._stated_config.get("transformers_weights")
        if not name:
            name = _INDEX if not self._has(_WEIGHTS) and self.file(_INDEX) else _WEIGHTS
        if not name.endswith(".json"):
            return {"": name}
        weight_map = (self.json(name) or {}).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise Refusal(f"{self.location} has no {name} with a weight_map. Fetch it again.")
        return weight_map

    def _open(self, file_names: Iterable[str], may_download: bool) -> Tensors:
        files = []
        for name in sorted(set(file_names)):
            file = self._weights_file(name, may_download)
            if file is None:
                raise Refusal(
                    f"{self.location} has no {name}. Only safetensors files are read: "
                    "fetch it again, or save the model with save_pretrained."
                )
            files.append(file)
        quantization = self._stated_config.get("quantization_config") or {}
        return Tensors(files, quantization.get("weight_block_size", _FP8_BLOCK))

    def _has(self, name: str) -> bool:
        return self._weights_file(name, may_download=False) is not None

    def _weights_file(self, name: str, may_download: bool) -> WeightsFile | None:
        if self._repository and not may_download:
            found = hub.locate(self._repository, name, self.token)
            if isinstance(found, hub.RemoteFile):
                return WeightsFile(f"{self.location}/{name}", found.size, found.read, is_remote=True)
            return WeightsFile.at(str(found)) if found else None
        path = self.file(name)
        return WeightsFile.at(str(path)) if path else None

    def _has_own_head(self, architecture: Architecture) -> bool:
        """Returns whether the files hold both a head and an embedding, and those differ. Only their shards are read."""
        both = [architecture.parts[part] + ".weight" for part in ("embedding", "logits_dense")]
        weight_map = self._weight_map()
        file_names = list(weight_map.values())
        if "" not in weight_map:
            listed = architecture.usual_names(weight_map)
            if not listed.keys() >= set(both):
                return False
            file_names = [weight_map[listed[name]] for name in both]
        if not all(map(self._has, file_names)):  # The shape alone may be wanted. Loading refuses this.
            return False
        tensors = self._open(file_names, may_download=False)
        stored = architecture.usual_names(tensors.names)
        if any(name not in stored or tensors.fault(stored[name]) for name in both):
            return False
        embedding, head = (tensors.read(stored[name]) for name in both)
        return not np.array_equal(embedding, head)

    def json(self, name: str) -> Any:
        """Returns the object in a JSON file, or None if the model has no such file."""
        path = self.file(name)
        if path is None:
            return None
        try:
            content = json.loads(storage.read(path))
        except ValueError as error:
            raise Refusal(f"{name} of {self.location} is not valid JSON: {error}.") from None
        if not isinstance(content, dict | None):
            raise Refusal(f"{name} of {self.location} should hold a JSON object.")
        return content

    def file(self, name: str) -> epath.Path | None:
        """Returns one of the model's files, downloaded if need be, or None if it has no such file."""
        if self._repository:
            copy = hub.download(self._repository, name, self.token)
            return epath.Path(copy) if copy else None
        path = epath.Path(self.location) / name
        return path if storage.is_file(str(path)) else None

    @property
    def _repository(self) -> str:
        return self.location.removeprefix("hf://").strip("/") if self.location.startswith("hf://") else ""


def find(path: str, token: str = "") -> Source | None:
    """Returns the Hugging Face model or PEFT adapter that a path names, or None if it names something else.

    A bare owner/name is taken for a model on the hub only if there is no local folder `owner`.
    """
    if path.startswith("hf://"):
        return Source(path, token)
    configs = (CONFIG, ADAPTER_CONFIG)
    if storage.is_remote(path):
        has_config = storage.is_bucket(path) and any(storage.is_file(str(storage.locate(path) / x)) for x in configs)
        return Source(path.rstrip("/")) if has_config else None
    folder = Path(path).expanduser()
    if any((folder / name).is_file() for name in configs):
        return Source(str(folder))
    if _HUB_NAME.fullmatch(path) and not folder.parent.exists():
        return Source(f"hf://{path}", token)
    return None


def is_tower(tensor_name: str) -> bool:
    return bool(_TOWER.match(tensor_name))


def is_hub_name(name: str) -> bool:
    """Returns whether a name that is no local path may be a model's on the hub. The oldest have no owner."""
    return bool(_HUB_NAME.fullmatch(name) or _HUB_NAME.fullmatch(f"owner/{name}"))


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """Writes safetensors files, with an index if there are several. One file's tensors are in memory at a time."""
    shards: list[list[str]] = []  # The names of the tensors in each file.
    total_bytes = 0
    for shard in _shards(tensors):
        path = folder / str(len(shards))
        path.touch()
        mode = path.stat().st_mode  # What the umask allows. The library makes its files private.
        safetensors.numpy.save_file(shard, path, {"format": "pt"})
        path.chmod(mode)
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
    (folder / _INDEX).write_bytes(_index(weight_map, total_bytes))


def upload_tensors(folder: epath.Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    """As `write_tensors`, for a bucket. That cannot rename, so the files' names do not hold their number."""
    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(_shards(tensors), 1):
        name = f"model-{number:05d}.safetensors"
        with tempfile.TemporaryDirectory() as scratch:
            safetensors.numpy.save_file(shard, Path(scratch, name), {"format": "pt"})
            storage.upload(Path(scratch, name), folder / name)
        weight_map |= dict.fromkeys(shard, name)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    storage.write(folder / _INDEX, _index(weight_map, total_bytes))


def _index(weight_map: dict[str, str], total_bytes: int) -> bytes:
    return json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2).encode()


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
