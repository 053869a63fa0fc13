"""One depth of multi-token prediction."""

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
    def __init__(self, model: ModelSpec, execution: Execution) -> None:
        embed, init = model.embed, model.init(Init("truncated", (2 * model.embed) ** -0.5))
        self.embedding_norm, self.hidden_norm, self.final_norm = (Norm(embed, model.norm) for _ in range(3))
        self.projection = Dense({"mlp": 2 * embed}, {"embed": embed}, init, execution.matmul)
        self.block = Block(model.blocks[-1], model, execution)

    def __call__(self, hidden: jax.Array, embedded: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        joined = jnp.concatenate([self.embedding_norm(embedded), self.hidden_norm(hidden)], axis=-1)
        constrain = self.block.execution.beside_weights
        y, _, aux = self.block(constrain(self.projection(constrain(joined))), context)
        return self.final_norm(y), aux
