"""TPU arrangements in which a short mesh axis runs round a physical ring, though the slice has no wrap-around there."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from MaxText.errors import Refusal


def ring_mesh(devices: Sequence[Any], shape: Sequence[int], ring: int, others: int, asked: str) -> np.ndarray:
    """Tiles the slice with 2 x (ring / 2) rings, which form the axis of that size. The other axis joins the tiles."""
    sizes = [size for size in shape if size > 1]
    if devices[0].platform != "tpu" or len(devices) != ring * others or sorted(sizes) != sorted([ring, others]):
        raise Refusal(
            f"{asked} needs a TPU slice of {ring * others} chips and two ici_* sizes, {others} and {ring}; "
            f"here are {len(devices)} {devices[0].platform} device(s) and the sizes {sizes}."
        )
    grid = np.empty(np.max([device.coords[:2] for device in devices], axis=0) + 1, object)
    for device in devices:
        grid[tuple(device.coords[:2])] = device
    half = ring // 2
    tiles = grid.reshape(-1, 2, grid.shape[1] // half, half).swapaxes(1, 2).copy()
    tiles[:, :, 1] = tiles[:, :, 1, ::-1].copy()  # Out along one row, and back along the other.
    tiles[1::2] = tiles[1::2, ::-1].copy()  # Consecutive tiles touch.
    rings = tiles.reshape(others, ring)
    return (rings if sizes[1] == ring else rings.T).reshape(shape)
