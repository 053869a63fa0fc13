"""Multi-token prediction (MTP), as in DeepSeek-V3."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.block import Block
from MaxText.model.dense import Dense
from MaxText.model.execution import Aux, Context, Execution
from MaxText.model.norm import Norm
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Init


class Depth(nnx.Module):
    """One depth: joins the previous depth's output with the next token's embedding, and runs one block on that."""

    def __init__(self, model: ModelSpec, execution: Execution) -> None:
        embed = model.embed
        init = model.init(Init("truncated", (2 * embed) ** -0.5))
        self.embedding_norm = Norm(embed, model.norm)
        self.hidden_norm = Norm(embed, model.norm)
        self.projection = Dense({"mlp": 2 * embed}, {"embed": embed}, init, execution.matmul)
        self.block = Block(model.mtp_block, model, execution)
        self.final_norm = Norm(embed, model.norm)

    def __call__(self, hidden: jax.Array, embedded: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        """`hidden`, `embedded` and the result are [batch, length, embed]."""
        beside_weights = self.block.execution.beside_weights
        joined = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], axis=-1)
        x = beside_weights(self.projection(beside_weights(joined)))
        y, _, aux = self.block(x, context)
        return self.final_norm(y), aux
