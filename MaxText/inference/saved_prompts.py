"""Keeps a prompt's keys and values in a folder, under a name that only the same prompt and model give."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import xxhash
from etils import epath

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.inference.runner import Prefill, Runner
from MaxText.store import migrate

_FORMAT = 2


class SavedPrompts:
    """Takes the place of `Runner.prefill`, and either writes each result to a folder or reads it from there.

    A file holds float32 arrays named 0, 1, 2...: the hidden states, and then each layer's keys and its values,
    or the arrays of its recurrent state.
    """

    def __init__(self, runner: Runner, model_keys: Mapping[str, Any], folder: str, read: bool) -> None:
        """`model_keys` are the architecture's keys that differ from their defaults."""
        self._runner = runner
        self._folder = storage.as_named(folder)
        self._read = read
        self._mixers = runner.model.spec.mixers
        description = json.dumps([model_keys, runner.model.execution.dtype.name], sort_keys=True)
        self._model_identity = description.encode() + runner.fingerprint()

    def __call__(self, ids: np.ndarray, length: int) -> Prefill:
        # A prompt may end in the id that pads it, which only these models tell apart.
        knows_length = any(mixer.state for mixer in self._mixers) or self._runner.model.spec.rope_switch
        prompt = ids[:, :length] if knows_length else ids
        digest = xxhash.xxh3_128_hexdigest(self._model_identity + prompt.tobytes())
        path = self._folder / f"v{_FORMAT}-{digest}.safetensors"
        if not self._read:
            return self._compute_and_save(ids, length, path)
        if not path.exists() and migrate.has_prompts_of_format_1(self._folder):
            return self._runner.prefill(ids, length)
        return self._load(path)

    def _compute_and_save(self, ids: np.ndarray, length: int, path: epath.Path) -> Prefill:
        prefill = self._runner.prefill(ids, length)
        replicated = jax.device_put(jax.tree.leaves(prefill), self._runner.model.execution.layout.sharding())
        arrays = {str(index): array.astype(np.float32) for index, array in enumerate(jax.device_get(replicated))}
        storage.write(path, safetensors.numpy.save(arrays))
        return prefill

    def _load(self, path: epath.Path) -> Prefill:
        try:
            stored = safetensors.numpy.load(path.read_bytes())
        except (OSError, safetensors.SafetensorError):
            raise Refusal(
                f"{self._folder} has no intact cache for this prompt and these weights. "
                "Decode once without load_from_prefill_dir to write it."
            ) from None
        dtype = self._runner.model.execution.dtype
        arrays = (stored[str(index)] for index in range(len(stored)))
        hidden = next(arrays).astype(dtype)
        entries = []
        for mixer in self._mixers:
            dtypes = [np.float32 if each.float32 else dtype for each in mixer.state]
            if mixer.cached_shapes:  # Keys, values and any indexer's keys.
                dtypes = [dtype] * (3 if mixer.index_dim else 2)
            entries.append(tuple(next(arrays).astype(each) for each in dtypes))
        return Prefill(hidden, entries)
