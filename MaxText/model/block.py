"""The one decoder block: h = x + post(attention(pre(x))), y = h + post(mlp(pre(h)))."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.dropout import dropout, subkey
from MaxText.model.attention import Attention
from MaxText.model.execution import RESIDUAL, Aux, Context, Execution, LayerCache
from MaxText.model.latent_attention import LatentAttention
from MaxText.model.mlp import Mlp
from MaxText.model.moe import Moe
from MaxText.model.norm import Norm
from MaxText.model.spec import BlockSpec, ModelSpec


class Block(nnx.Module):
    mlp: Mlp
    shared_experts: Mlp

    def __init__(self, spec: BlockSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec, self.execution, self.dropout_rate = spec, execution, model.dropout_rate
        self.pre_self_attention_layer_norm = Norm(model.embed, model.norm)
        self.self_attention = (LatentAttention if spec.attention.latent else Attention)(
            spec.attention, model, execution
        )
        if spec.post_attention_norm:
            self.post_self_attention_norm = Norm(model.embed, model.norm)
        if spec.residual != "parallel_shared_norm":
            self.post_self_attention_layer_norm = Norm(model.embed, model.norm)  # MaxText's name for the pre-MLP norm.
        if spec.mlp:
            setattr(self, "shared_experts" if spec.moe else "mlp", Mlp(spec.mlp, model, execution))
        if spec.moe:
            self.MoeBlock_0 = Moe(spec.moe, model, execution)  # MaxText's name, too.
        if spec.post_mlp_norm:
            self.post_ffw_norm = Norm(model.embed, model.norm)

    def __call__(
        self, x: jax.Array, context: Context, cache: LayerCache | None = None
    ) -> tuple[jax.Array, LayerCache | None, Aux]:
        spec, key, constrain = self.spec, context.dropout_key, self.execution.beside_weights
        x = checkpoint_name(self._constrain(x), "decoder_layer_input")
        normed = self._constrain(self.pre_self_attention_layer_norm(x))
        branch, cache = self.self_attention(constrain(normed), context._replace(dropout_key=subkey(key, 0)), cache)
        branch = constrain(branch)
        if spec.post_attention_norm:
            branch = self.post_self_attention_norm(branch)
        h = x + self._constrain(dropout(branch, self.dropout_rate, subkey(key, 1)))

        if spec.residual != "parallel_shared_norm":
            normed = self._constrain(self.post_self_attention_layer_norm(h if spec.residual == "sequential" else x))
        branch, aux = self._feed_forward(constrain(normed), context, decoding=cache is not None)
        branch = constrain(branch)
        if spec.post_mlp_norm:
            branch = self.post_ffw_norm(branch)
        y = h + self._constrain(dropout(branch, self.dropout_rate, subkey(key, 2)))
        return y, cache, aux | (_statistics(y) if self.execution.record_activations else {})

    def _feed_forward(self, x: jax.Array, context: Context, decoding: bool) -> tuple[jax.Array, Aux]:
        if not self.spec.moe:
            return self.mlp(x), {}
        routed, aux = self.MoeBlock_0(x, context.segment_ids, decoding)
        return routed + self.shared_experts(x) if self.spec.mlp else routed, aux

    def _constrain(self, x: jax.Array) -> jax.Array:
        return self.execution.layout.constrain(x, RESIDUAL)


def _statistics(y: jax.Array) -> Aux:
    y = jax.lax.stop_gradient(y).astype(jnp.float32)
    return {"activ_mean": y.mean(), "activ_stdev": y.std(), "activ_fraction_zero": jnp.mean(y == 0)}
