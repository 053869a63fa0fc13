"""Decides, on the device, whether an update is applied."""

import dataclasses

import jax
import jax.numpy as jnp

from MaxText.model.weights import Tree
from MaxText.pyconfig.sections.checkpoint import GuardKeys


@dataclasses.dataclass(frozen=True)
class Guard:
    keys: GuardKeys

    def initial_buffers(self) -> Tree:
        return {}

    def judge(self, buffers: Tree, loss: jax.Array, grad_norm: jax.Array) -> tuple[jax.Array, Tree]:
        """Whether to apply the update, and the guard's buffers after it."""
        return jnp.isfinite(loss) & jnp.isfinite(grad_norm), buffers
