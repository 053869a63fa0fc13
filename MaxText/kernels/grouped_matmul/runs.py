"""The arithmetic of runs that start on whole tiles."""

import jax
import jax.numpy as jnp


def rows_in_tiles(rows: int, groups: int, tile: int) -> int:
    """Returns the rows of a buffer that holds this many, however they are grouped."""
    most_padding = min(groups, rows) * (tile - 1)
    return (rows + most_padding) // tile * tile


def groups_of_tiles(rows: int, sizes: jax.Array, tile: int) -> jax.Array:
    """Returns the group of each tile of a buffer, or the number of groups for a tile past the last run."""
    first_rows = jnp.arange(0, rows, tile)
    return jnp.sum(first_rows[:, None] >= jnp.cumsum(sizes), axis=1)
