"""The tensors in a model's safetensors files, read one at a time. FP8 ones are multiplied by their scales."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from MaxText.errors import Refusal

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_FP8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
_EXPONENTS = {"F8_E8M0": jnp.float8_e8m0fnu, "U8": jnp.float8_e8m0fnu}  # Scales that are powers of two.
_SCALES = "_scale_inv"  # After the name of the weight that they multiply.
_LENGTH_BYTES = 8  # A file starts with the length of its header.


class Stored(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    """The tensors of these files. `block` is the [rows, columns] that share an FP8 scale, if the config says."""

    def __init__(self, paths: Iterable[Path], block: Sequence[int] | None = None) -> None:
        self._block = block
        self._stored = {name: stored for path in paths for name, stored in _header(path).items()}
        scales = {name + _SCALES for name, stored in self._stored.items() if stored.dtype in _FP8}
        # Activations are not quantized here, so their scales have no use.
        self.names = [name for name in self._stored if name not in scales and not name.endswith(".activation_scale")]

    def shape(self, name: str) -> tuple[int, ...]:
        return self._stored[name].shape

    def fault(self, name: str) -> str | None:
        """Returns why a tensor cannot be read as floats, or None if it can."""
        stored = self._stored[name]
        if stored.dtype in _FLOATS:
            return None
        scales = self._stored.get(name + _SCALES)
        if stored.dtype not in _FP8:
            return f"quantized to {stored.dtype}"
        if scales is None or scales.dtype not in _FLOATS | _EXPONENTS:
            return f"quantized to {stored.dtype}, without a {name.rpartition('.')[2]}{_SCALES} of floats"
        if self._block_of(name) is None:
            return f"{scales.shape} scales do not fit {stored.shape} in blocks of {self._block}"
        return None

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor that has no `fault`."""
        values = _values(self._stored[name])
        block = self._block_of(name) if self._stored[name].dtype in _FP8 else None
        if block is None:
            return values
        rows, columns = values.shape
        scales = np.atleast_2d(_values(self._stored[name + _SCALES]).astype(np.float32))
        return values.astype(np.float32) * scales.repeat(block[0], 0).repeat(block[1], 1)[:rows, :columns]

    def _block_of(self, name: str) -> Sequence[int] | None:
        """Returns the block that each of a matrix's scales covers. The last ones of a row or column may be partial."""
        shape = self._stored[name].shape
        scales = self._stored.get(name + _SCALES)
        if scales is None or len(shape) != 2:
            return None
        if math.prod(scales.shape) == 1:
            return shape
        fits = self._block and scales.shape == tuple(
            -(-size // side) for size, side in zip(shape, self._block, strict=True)
        )
        return self._block if fits else None


def _header(path: Path) -> dict[str, Stored]:
    """Returns a file's tensors. The library checks the file, but cannot hand FP8 to NumPy, so we need the offsets."""
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise Refusal(f"{path} is damaged: {error}. Fetch it again.") from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    start = _LENGTH_BYTES + length
    return {
        name: Stored(path, start + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in entries.items()
    }


def _values(stored: Stored) -> np.ndarray:
    dtype = np.dtype((_FLOATS | _FP8 | _EXPONENTS)[stored.dtype])
    return np.fromfile(stored.path, dtype, math.prod(stored.shape), offset=stored.offset).reshape(stored.shape)
