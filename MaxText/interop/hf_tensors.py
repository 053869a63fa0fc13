"""The tensors in a model's safetensors files, read one at a time. FP8 and MXFP4 ones are multiplied by their scales."""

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
# MXFP4 keeps a tensor [experts, inputs, outputs] as two, after its name: bytes [experts, outputs, blocks, 16], each
# with two values, and an exponent for each block.
_FP4_BLOCKS = "_blocks"
_FP4_SCALES = "_scales"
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

    def entry(self, index: int | None) -> "Stored":
        """Returns where one entry of its first axis lies. None stands for all."""
        if index is None:
            return self
        one = self._replace(shape=self.shape[1:])
        return one._replace(offset=self.offset + index * _size(one))


class Tensors:
    """The tensors of these files. `block` is the [rows, columns] that share an FP8 scale, if the config says."""

    def __init__(self, files: Sequence[WeightsFile], block: Sequence[int] | None = None) -> None:
        self._block = block
        self._stored = {name: stored for header in storage.each(_header, files) for name, stored in header.items()}
        self.is_remote = any(file.is_remote for file in files)
        # If set, each host fetches a part of every tensor, and the devices pass the parts around. All must read alike.
        self.are_read_together = False
        scales = {name + _SCALES for name, stored in self._stored.items() if stored.dtype in _FP8}
        self._fp4 = {name.removesuffix(_FP4_BLOCKS) for name in self._stored if name.endswith(_FP4_BLOCKS)}
        parts = scales | {name + part for name in self._fp4 for part in (_FP4_BLOCKS, _FP4_SCALES)}
        # Activations are not quantized here, so their scales have no use.
        self.names = [name for name in self._stored if name not in parts and not name.endswith(".activation_scale")]
        self.names += sorted(self._fp4)

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._fp4:
            experts, outputs, blocks, size = self._stored[name + _FP4_BLOCKS].shape
            return experts, 2 * blocks * size, outputs
        return self._stored[name].shape

    def fault(self, name: str) -> str | None:
        """Returns why a tensor cannot be read as floats, or None if it can."""
        if name in self._fp4:
            return self._fp4_fault(name)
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

    def read(self, name: str, entry: int | None = None) -> np.ndarray:
        """Returns a tensor that has no `fault`, or one `entry` of a stack of experts."""
        if name in self._fp4:
            return self._fp4_values(name, entry)
        if entry is not None:
            return self._values(self._stored[name].entry(entry))
        values = self._values(self._stored[name])
        block = self._block_of(name) if self._stored[name].dtype in _FP8 else None
        if block is None:
            return values
        rows, columns = values.shape
        scales = np.atleast_2d(self._values(self._stored[name + _SCALES]).astype(np.float32))
        return values.astype(np.float32) * scales.repeat(block[0], 0).repeat(block[1], 1)[:rows, :columns]

    def _fp4_fault(self, name: str) -> str | None:
        blocks = self._stored[name + _FP4_BLOCKS]
        scales = self._stored.get(name + _FP4_SCALES)
        if blocks.dtype != "U8" or len(blocks.shape) != 4:
            return f"blocks of {blocks.dtype} {blocks.shape} are not MXFP4"
        if scales is None or scales.dtype not in _EXPONENTS or scales.shape != blocks.shape[:-1]:
            return (
                f"quantized to MXFP4, without {blocks.shape[:-1]} exponents in {name.rpartition('.')[2]}{_FP4_SCALES}"
            )
        return None

    def _fp4_values(self, name: str, entry: int | None) -> np.ndarray:
        packed = self._values(self._stored[name + _FP4_BLOCKS].entry(entry)).view(np.uint8)
        scales = self._values(self._stored[name + _FP4_SCALES].entry(entry)).astype(np.float32)
        codes = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*scales.shape, -1)
        values = codes.view(jnp.float4_e2m1fn).astype(np.float32) * scales[..., None]
        return values.reshape(*scales.shape[:-1], -1).swapaxes(-1, -2)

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
        raise Refusal(f"{file.name} is damaged: its header is not intact ({error}). Fetch it again.") from None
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
