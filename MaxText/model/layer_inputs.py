"""Per-layer embeddings: each block gets a small vector of its own for every token, and gates it into the stream."""

import jax
from flax import nnx

from MaxText.model.execution import Execution
from MaxText.model.layers import ACTIVATIONS, Dense, Norm
from MaxText.model.spec import LayerInputSpec, ModelSpec
from MaxText.model.weights import Init, declare


class LayerInputs(nnx.Module):
    """Makes the vectors of all blocks, from a second table of embeddings and from a projection of the first."""

    def __init__(self, spec: LayerInputSpec, model: ModelSpec, execution: Execution) -> None:
        self.width = spec.width
        self.beside_weights = execution.beside_weights
        columns = len(model.blocks) * spec.width
        shape = (spec.rows or model.padded_vocab_size, columns)
        table_init = model.init(Init("normal", spec.width**-0.5))
        self.embedding = declare(shape, ("vocab", "embed"), table_init, "embedding", input_axes=(0,))
        init = model.init(Init("truncated", model.embed**-0.5))
        self.projection = Dense({"embed": model.embed}, {"mlp": columns}, init, execution.matmul)
        self.norm = Norm(spec.width, model.norm)

    def __call__(self, looked_up: jax.Array, embedded: jax.Array) -> jax.Array:
        """Takes the tokens' rows of `embedding`, and the first block's input, to [batch, length, blocks, width]."""
        by_block = (*embedded.shape[:2], -1, self.width)
        projected = self.projection(self.beside_weights(embedded)) * embedded.shape[-1] ** -0.5
        return (self.norm(projected.reshape(by_block)) + looked_up.reshape(by_block) * self.width**0.5) * 2**-0.5


class LayerInputBranch(nnx.Module):
    """A block's third branch: a small gated MLP whose up projection is the token's vector."""

    def __init__(self, spec: LayerInputSpec, model: ModelSpec, execution: Execution) -> None:
        self.activation = spec.activation
        self.beside_weights = execution.beside_weights
        embed = {"embed": model.embed}
        hidden = {"mlp": spec.width}
        self.gate = Dense(embed, hidden, model.init(Init("truncated", model.embed**-0.5)), execution.matmul)
        self.projection = Dense(hidden, embed, model.init(Init("truncated", spec.width**-0.5)), execution.matmul)
        self.norm = Norm(model.embed, model.norm)

    def __call__(self, x: jax.Array, own_input: jax.Array) -> jax.Array:
        """Takes [batch, length, embed] and [batch, length, width] to the first shape."""
        gate = ACTIVATIONS[self.activation](self.gate(self.beside_weights(x)))
        return self.norm(self.beside_weights(self.projection(gate * own_input)))
