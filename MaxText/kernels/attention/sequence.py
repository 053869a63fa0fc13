"""Context parallelism: sequences that are split along their length over several devices.

Under a causal mask, later queries have more keys. So a sequence is cut into twice as many pieces as devices, and
device r answers for pieces r and 2n - 1 - r, which together cost the same everywhere.
The keys and values are either gathered whole, or passed round a ring.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class SequenceSplit:
    """How the queries are dealt to the devices. Its methods are for use inside `shard_map`."""

    axes: tuple[str, ...]
    devices: int
    strategy: str = "all_gather"  # Or "ring".

    @property
    def rank(self) -> jax.Array:
        return lax.axis_index(self.axes)

    def query_order(self, length: int) -> np.ndarray:
        """Returns [devices, queries]: where in the sequence each of a device's queries stands."""
        pieces = np.arange(length, dtype=np.int32).reshape(2 * self.devices, -1)
        held = sorted(range(len(pieces)), key=lambda piece: (self._holder(piece), piece % 2))
        return pieces[held].reshape(self.devices, -1)

    def whole(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(x, self.axes, axis=1, tiled=True)

    def deal(self, x: jax.Array, back: bool = False) -> jax.Array:
        """Moves consecutive shards into `query_order`, or back."""
        moved = []
        for parity, half in enumerate(jnp.split(x, 2, axis=1)):
            routes = [(rank, self._holder(2 * rank + parity)) for rank in range(self.devices)]
            moved.append(lax.ppermute(half, self.axes, [route[::-1] for route in routes] if back else routes))
        return jnp.concatenate(moved, axis=1)

    def early_first(self, x: jax.Array) -> jax.Array:
        """Takes a device's two pieces from `query_order` to the order of the row, or back."""
        return jnp.where(self.rank % 2 == 1, jnp.roll(x, x.shape[1] // 2, axis=1), x)

    def pass_on(self, arrays: Any) -> Any:
        """Sends the arrays to the next device, and returns those of the device before."""
        return lax.ppermute(arrays, self.axes, [(rank, (rank + 1) % self.devices) for rank in range(self.devices)])

    def _holder(self, piece: int) -> int:
        return min(piece, 2 * self.devices - 1 - piece)
