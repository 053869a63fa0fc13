"""QK-clip, which with Muon makes the MuonClip of Kimi K2.

After each update, a head whose largest attention logit in that step passed the threshold has its query and key
weights scaled, so that the same logit would have met the threshold. It keeps no state.
"""

import dataclasses

import jax
import jax.numpy as jnp

from MaxText import pytrees
from MaxText.errors import Refusal
from MaxText.model.spec import BlockSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree


@dataclasses.dataclass(frozen=True)
class QkClip:
    """Each mixer says which of its weights shrink, in `MixerSpec.clip_factors`."""

    model: Transformer
    threshold: float

    def check(self, frozen: frozenset[str]) -> None:
        """Refuses a model in which there is nothing to scale, or in which those weights do not train."""
        attention = [block.mixer for block in self.model.spec.trained_blocks if _has_logits(block)]
        if not attention:
            raise Refusal("use_qk_clip=true, but the model has no attention layer. Leave it out.")
        heads = max(mixer.query_heads for mixer in attention)
        names = jax.eval_shape(self._factors, jax.ShapeDtypeStruct((len(attention), heads), jnp.float32)).keys()
        if not names:
            raise Refusal("use_qk_clip has no effect under QK norm, which would undo it. Keep one of the two.")
        if held := sorted(frozen & names):
            raise Refusal(
                f"use_qk_clip scales {held[0]}, which LoRA or trainable_parameters_mask has frozen. "
                "Leave it out, or let that weight train."
            )

    def __call__(self, params: Tree, max_logits: jax.Array) -> Tree:
        """Returns the clipped weights. `max_logits` is [attention layers, heads]."""
        leaves = pytrees.flat(params)
        for name, factor in self._factors(max_logits).items():
            leaves[name] = (leaves[name] * factor).astype(leaves[name].dtype)
        return pytrees.nested(leaves)

    def _factors(self, max_logits: jax.Array) -> dict[str, jax.Array]:
        shrink = self.threshold / jnp.maximum(max_logits, self.threshold)
        factors = {}
        for place, own in self.model.by_place(shrink, _has_logits):
            mixer = place.block.mixer
            for name, factor in place.stacked(mixer.clip_factors, own).items():
                factors[place.path(mixer.stored_name, name)] = factor
        return factors


def _has_logits(block: BlockSpec) -> bool:
    return bool(block.mixer.query_heads)
