"""The indexer of DeepSeek Sparse Attention: a small scorer that picks the keys which each query reads."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.errors import Refusal
from MaxText.kernels.attention.indexing import KEPT, Index
from MaxText.model.execution import Context, Execution
from MaxText.model.layers import Dense, Norm
from MaxText.model.rope import rotate
from MaxText.model.spec import HfScores, ModelSpec, NormSpec, RopeSpec
from MaxText.model.weights import Blueprint, Init, freeze
from MaxText.pyconfig.sections.model import ModelKeys

IN_NAMES = "/indexer/"  # Of its weights.
HF_PARTS = {
    "self_attention/indexer/index_query": "self_attn.indexer.wq_b",
    "self_attention/indexer/index_key": "self_attn.indexer.wk",
    "self_attention/indexer/index_key_norm": "self_attn.indexer.k_norm",
    "self_attention/indexer/head_weights": "self_attn.indexer.weights_proj",
}
_KEY_NORM = NormSpec(1e-6, layer_norm=True)  # DeepSeek's, whatever the other norms are.


@dataclasses.dataclass(frozen=True)
class IndexerSpec:
    """Its heads share one key for each token. A head has its rotary channels first."""

    heads: int
    head_dim: int
    top_k: int
    query_rank: int  # The width of MLA's query bottleneck, which it then reads. 0: it reads the mixer's input.
    rope: RopeSpec | None
    trains: bool = False
    warms_up: bool = False  # In training, attention reads every key.
    lent: bool = False  # Later layers may use its choice.
    borrowed: bool = False  # This layer has no indexer, and uses the choice of the last one that has.

    def weights(self, embed: int) -> int:
        return (self.query_rank or embed) * self.heads * self.head_dim + embed * (self.head_dim + self.heads)

    def flops(self, seen: float, read: float) -> float:
        """It scores every key that a query sees. Its loss has a gradient for those that the query reads."""
        backward = 2 * read if self.trains else 0
        return 2 * self.heads * self.head_dim * (seen + backward)

    def hf_conversion(self, theirs: HfScores) -> dict[str, Any]:
        """Returns that of its query, which makes up for YaRN's amplitude as MLA's does."""
        rotary = 2 * len(self.rope.frequencies) if self.rope else 0
        return {"gain": np.where(np.arange(self.head_dim) < rotary, theirs.rotary_gain, 1)}


def build(keys: ModelKeys, rope: RopeSpec | None, query_rank: int, borrows: bool) -> IndexerSpec:
    """`rope` is that of the layer's attention."""
    if rope and 2 * len(rope.frequencies) > keys.indexer_head_dim:
        raise Refusal(
            f"The indexer rotates as many channels as attention does, {2 * len(rope.frequencies)}, but "
            f"indexer_head_dim={keys.indexer_head_dim}. Raise that."
        )
    return IndexerSpec(
        heads=keys.indexer_n_heads,
        head_dim=keys.indexer_head_dim,
        top_k=keys.indexer_topk,
        query_rank=query_rank,
        rope=dataclasses.replace(rope, interleaved=keys.indexer_rope_interleave) if rope else None,
        trains=bool(keys.indexer_loss_scaling_factor),
        warms_up=bool(keys.indexer_loss_scaling_factor) and not keys.indexer_sparse_training,
        lent=keys.use_index_share,
        borrowed=keys.use_index_share and borrows,
    )


def settings(layers: Sequence[IndexerSpec]) -> dict[str, Any]:
    """Returns what decides the function of a model's indexers, for `MixerSpec.settings`."""
    if not layers:
        return {"use_indexer": False}
    return {
        "use_indexer": True,
        "indexer_n_heads": layers[0].heads,
        "indexer_head_dim": layers[0].head_dim,
        "indexer_topk": layers[0].top_k,
        "indexer_rope_interleave": any(each.rope and each.rope.interleaved for each in layers),
        "these layers that share an indexer": [place for place, each in enumerate(layers) if each.borrowed],
    }


class Indexer(nnx.Module):
    """No gradient passes through it into the model, and the model's loss gives it none."""

    def __init__(self, spec: IndexerSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.layout = execution.layout

        def dense(width: int, outputs: dict[str, int]) -> Dense:
            return Dense({"embed": width}, outputs, model.init(Init("normal", width**-0.5)), execution.matmul)

        self.index_query = dense(spec.query_rank or model.embed, {"q_heads": spec.heads, "kv": spec.head_dim})
        self.index_key = dense(model.embed, {"kv": spec.head_dim})
        self.index_key_norm = Norm(spec.head_dim, _KEY_NORM)
        self.head_weights = dense(model.embed, {"q_heads": spec.heads})
        if not spec.trains:  # Otherwise weight decay would wear it away.
            freeze(self)
        self.weight_axes = tuple(weight.axes for weight in jax.tree.leaves(Blueprint(self).weights))

    def __call__(self, x: jax.Array, query_input: jax.Array, context: Context) -> Index:
        spec = self.spec
        x, query_input = jax.lax.stop_gradient((x, query_input))
        by_head = ("activation_batch", "activation_length", "activation_heads")
        query = self.layout.constrain(self.index_query(query_input), (*by_head, None))
        key = self.index_key_norm(self.index_key(x))[:, :, None]
        if spec.rope:
            query = rotate(query, context.positions, spec.rope, context.segment_ids)
            key = rotate(key, context.positions, spec.rope, context.segment_ids)
        weights = self.head_weights(x).astype(jnp.float32) * (spec.heads * spec.head_dim) ** -0.5
        return Index(query, self.layout.constrain(weights, by_head), key)

    def loss(self, with_gradient: Callable[[Index], tuple[jax.Array, Index]], *inputs: Any) -> jax.Array:
        """Returns a loss of what it makes of the inputs, given a function that returns that loss and its gradient.

        The gradient ends at these weights, so the forward pass finishes it. The backward pass only scales it.
        """
        structure, state = nnx.split(self)
        stored, tree = jax.tree.flatten(nnx.to_pure_dict(state))
        weights = [weight[...] for weight in stored]  # With any adapter added.

        def make_index(weights: list[jax.Array]) -> Index:
            return nnx.merge(structure, jax.tree.unflatten(tree, weights))(*inputs)

        index, pull_back = jax.vjp(make_index, jax.lax.stop_gradient(weights))
        loss, index_grad = with_gradient(index)
        grads = list(map(self.layout.constrain, pull_back(index_grad)[0], self.weight_axes))
        return _with_gradient(loss, weights, [checkpoint_name(grad, KEPT) for grad in grads])


@jax.custom_vjp
def _with_gradient(loss: jax.Array, weights: list[jax.Array], grads: list[jax.Array]) -> jax.Array:
    return loss


def _scaled_gradient(grads: list[jax.Array], factor: jax.Array) -> tuple[None, list[jax.Array], None]:
    return None, [(factor * grad).astype(grad.dtype) for grad in grads], None


_with_gradient.defvjp(lambda loss, weights, grads: (loss, grads), _scaled_gradient)
