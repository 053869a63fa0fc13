"""The tensors in a model's safetensors files, read one at a time. FP8 ones are multiplied by their scales."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from MaxText import storage
from MaxText.errors import Refusal
from MaxText.parallel import hosts

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
_FP8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
_EXPONENTS = {"F8_E8M0": jnp.float8_e8m0fnu, "U8": jnp.float8_e8m0fnu}  # Scales that are powers of two.
_DTYPES = _FLOATS | _FP8 | _EXPONENTS
_SCALES = "_scale_inv"  # After the name of the weight that they multiply.
_LENGTH_BYTES = 8  # A file starts with the length of its header.
_LONGEST_HEADER = 10**8
_REQUEST_BYTES = 2**24


class WeightsFile(NamedTuple):
    """A safetensors file on a disk, in a bucket or on the hub."""

    name: str
    size: int
    read: Callable[[int, int], bytes]  # From one offset up to another.
    is_remote: bool

    @classmethod
    def at(cls, path: str) -> "WeightsFile":
        return cls(path, storage.stat(path).size, functools.partial(storage.read_range, path), storage.is_remote(path))


class Stored(NamedTuple):
    """Where a tensor lies."""

    file: WeightsFile
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    """The tensors of these files. `block` is the [rows, columns] that share an FP8 scale, if the config says."""

    def __init__(self, files: Sequence[WeightsFile], block: Sequence[int] | None = None) -> None:
        self._block = block
        self._stored = {name: stored for header in storage.each(_header, files) for name, stored in header.items()}
        self.is_remote = any(file.is_remote for file in files)
        # If set, each host fetches a part of every tensor, and the devices pass the parts around. All must read alike.
        self.are_read_together = False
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
        values = self._values(self._stored[name])
        block = self._block_of(name) if self._stored[name].dtype in _FP8 else None
        if block is None:
            return values
        rows, columns = values.shape
        scales = np.atleast_2d(self._values(self._stored[name + _SCALES]).astype(np.float32))
        return values.astype(np.float32) * scales.repeat(block[0], 0).repeat(block[1], 1)[:rows, :columns]

    def _values(self, stored: Stored) -> np.ndarray:
        size = _size(stored)
        if not self.are_read_together:
            content = np.frombuffer(_fetch(stored.file, stored.offset, stored.offset + size), np.uint8)
        else:
            index, count = hosts.place()
            share = -(-size // count)
            start, stop = (stored.offset + min(host * share, size) for host in (index, index + 1))
            with hosts.together():
                own = np.frombuffer(_fetch(stored.file, start, stop).ljust(share, b"\0"), np.uint8)
            content = multihost_utils.process_allgather(own, tiled=True)[:size]
        return content.view(_DTYPES[stored.dtype]).reshape(stored.shape)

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


def _header(file: WeightsFile) -> dict[str, Stored]:
    """Returns a file's tensors. The library reads only local files, and cannot hand FP8 to NumPy."""
    start = _LENGTH_BYTES + int.from_bytes(file.read(0, min(_LENGTH_BYTES, file.size)), "little")
    try:
        entries = dict(json.loads(file.read(_LENGTH_BYTES, start) if start <= min(file.size, _LONGEST_HEADER) else b""))
        entries.pop("__metadata__", None)
        tensors = {}
        end = 0
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            tensors[name] = Stored(file, start + end, entry["dtype"], tuple(entry["shape"]))
            first, last = entry["data_offsets"]
            if first != end or (entry["dtype"] in _DTYPES and last - first != _size(tensors[name])):
                raise ValueError(f"{name} does not fill its place")
            end = last
    except (ValueError, TypeError, KeyError) as error:
        raise Refusal(f"{file.name} is damaged: its header is not sound ({error}). Fetch it again.") from None
    if start + end != file.size:
        raise Refusal(f"{file.name} is damaged: it has {file.size:,} bytes, not {start + end:,}. Fetch it again.")
    return tensors


def _size(stored: Stored) -> int:
    return math.prod(stored.shape) * np.dtype(_DTYPES[stored.dtype]).itemsize


def _fetch(file: WeightsFile, start: int, stop: int) -> bytes:
    if not file.is_remote:
        return file.read(start, stop)
    starts = range(start, stop, _REQUEST_BYTES)
    return b"".join(storage.each(lambda first: file.read(first, min(first + _REQUEST_BYTES, stop)), starts))
