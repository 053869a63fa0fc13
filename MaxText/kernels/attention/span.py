"""Which keys each query sees, in the form that fused kernels take: a range, and never a length x length mask."""

import dataclasses

import jax
import jax.numpy as jnp

from MaxText.kernels.attention.options import first_visible_key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Span:
    """A query sees the keys from `first` to `last`, both included. Each is [batch, queries], or None for no limit."""

    first: jax.Array | None = None
    last: jax.Array | None = None
    # Query i also sees no key after key i. There are then as many keys as queries.
    causal: bool = dataclasses.field(default=True, metadata={"static": True})
    # A causal query sees at most this many keys, unless it is 0. Where `first` is given, it already says so.
    window: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of_rows(cls, segments: jax.Array | None, window: int) -> "Span":
        """Returns the span of causal attention within whole rows."""
        first = None if segments is None else first_visible_key(segments, segments.shape, window)
        return cls(first, window=window)

    def bounds(self, batch: int, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Returns the first and the last key of every query, whatever limits them."""
        first = first_visible_key(None, (batch, queries), self.window) if self.first is None else self.first
        last = jnp.full((batch, queries), keys - 1) if self.last is None else self.last
        return first, jnp.minimum(last, jnp.arange(queries)) if self.causal else last

    def mask(self, batch: int, queries: int, keys: int) -> jax.Array:
        """Returns [batch, queries, keys], which is true where the query sees the key."""
        first, last = self.bounds(batch, queries, keys)
        index = jnp.arange(keys)
        return (first[..., None] <= index) & (index <= last[..., None])
