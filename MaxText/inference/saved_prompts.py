"""Keeps a prompt's keys and values in a folder, under a name that only the same prompt and weights give."""

import json

import jax
import numpy as np
import safetensors.numpy
import xxhash
from etils import epath

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.inference.runner import Prompted, Runner

_FORMAT = 1


class SavedPrompts:
    """Stands in for `Runner.prefill`."""

    def __init__(self, runner: Runner, folder: str, read: bool) -> None:
        self._runner, self._folder, self._read = runner, epath.Path(folder), read
        described = json.dumps([_FORMAT, repr(runner.model.spec), runner.model.execution.dtype.name]).encode()
        self._model = described + runner.fingerprint()

    def __call__(self, ids: np.ndarray) -> Prompted:
        file = self._folder / f"{xxhash.xxh3_128_hexdigest(self._model + ids.tobytes())}.safetensors"
        return self._load(file) if self._read else self._save(file, self._runner.prefill(ids))

    def _save(self, file: epath.Path, prompted: Prompted) -> Prompted:
        whole = jax.device_get(
            jax.device_put(jax.tree.leaves(prompted), self._runner.model.execution.layout.sharding())
        )
        storage.make_folder(self._folder)
        storage.write(file, safetensors.numpy.save({str(index): x.astype(np.float32) for index, x in enumerate(whole)}))
        return prompted

    def _load(self, file: epath.Path) -> Prompted:
        try:
            stored = safetensors.numpy.load(file.read_bytes())
        except (OSError, safetensors.SafetensorError):
            raise Refusal(
                f"{self._folder} has no sound cache for this prompt and these weights. "
                "Decode once without load_from_prefill_dir to write it."
            ) from None
        hidden, *rest = (stored[str(index)].astype(self._runner.model.execution.dtype) for index in range(len(stored)))
        return Prompted(hidden, list(zip(rest[::2], rest[1::2], strict=True)))
