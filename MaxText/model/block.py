"""The one decoder block, of which every family is made, and the depths of multi-token prediction that reuse it."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.dropout import dropout, subkey
from MaxText.model.execution import RESIDUAL, Aux, Context, Execution, LayerCache, Outcome
from MaxText.model.layer_inputs import LayerInputBranch
from MaxText.model.layers import Dense, Mlp, Norm
from MaxText.model.moe import Moe, SharedExpertGate
from MaxText.model.spec import BlockSpec, ModelSpec
from MaxText.model.weights import ONES, Init, declare, freeze


class Block(nnx.Module):
    """h = x + mixer(norm(x)), then y = h + feed_forward(norm(h)), with the norms before each branch, after it, or both.

    A block may lack either branch. The attributes' names are those of the weights in MaxText's checkpoints.
    """

    mlp: Mlp
    shared_experts: Mlp

    def __init__(self, spec: BlockSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        self.dropout_rate = model.dropout_rate
        self.branch_scale = model.branch_scale
        if spec.has_mixer:
            self._declare_mixer(model)
        if spec.has_feed_forward:
            self._declare_feed_forward(model)
        if spec.layer_input:
            self.layer_input = LayerInputBranch(spec.layer_input, model, execution)
        if spec.scales_output:
            self.output_scale = _FixedScale()

    def _declare_mixer(self, model: ModelSpec) -> None:
        spec = self.spec
        if spec.pre_norms:
            self.pre_self_attention_layer_norm = Norm(model.embed, model.norm)
        setattr(self, spec.mixer.stored_name, spec.mixer.module(model, self.execution))
        if spec.post_attention_norm:
            self.post_self_attention_norm = Norm(model.embed, model.norm)

    def _declare_feed_forward(self, model: ModelSpec) -> None:
        spec = self.spec
        execution = self.execution
        if spec.pre_norms and spec.residual != "parallel_shared_norm":
            self.post_self_attention_layer_norm = Norm(model.embed, model.norm)  # The norm before the feed-forward.
        if spec.moe:
            self.MoeBlock_0 = Moe(spec.moe, model, execution)
        if spec.mlp:
            setattr(self, "shared_experts" if spec.moe else "mlp", Mlp(spec.mlp, model, execution))
        if spec.separate_moe_norms:
            self.router_norm = Norm(model.embed, model.norm)
            self.pre_experts_norm = Norm(model.embed, model.norm)
            self.post_experts_norm = Norm(model.embed, model.norm)
            self.post_shared_experts_norm = Norm(model.embed, model.norm)
        if spec.gates_shared_experts:
            self.shared_expert_gate = SharedExpertGate(model, execution)
        if spec.post_mlp_norm:
            self.post_ffw_norm = Norm(model.embed, model.norm)

    def __call__(self, x: jax.Array, context: Context, cache: LayerCache | None = None) -> Outcome:
        """Maps [batch, length, embed] to the same shape."""
        spec = self.spec
        beside_weights = self.execution.beside_weights
        x = checkpoint_name(self._constrain(x), "decoder_layer_input")
        y = source = normed = x
        aux: Aux = {}
        lent: dict[str, Any] = {}

        if spec.has_mixer:
            normed = self._constrain(self.pre_self_attention_layer_norm(x)) if spec.pre_norms else x
            mixer = getattr(self, spec.mixer.stored_name)
            branch, cache, aux, lent = Outcome(*mixer(beside_weights(normed), context.folded(0), cache))
            branch = beside_weights(branch)
            if spec.post_attention_norm:
                branch = self.post_self_attention_norm(branch)
            y = self._added(y, branch, subkey(context.dropout_key, 1))

        if spec.has_feed_forward:
            if spec.residual != "parallel_shared_norm":
                source = y if spec.residual == "sequential" else x
                normed = self._constrain(self.post_self_attention_layer_norm(source)) if spec.pre_norms else source
            branch, of_experts = self._feed_forward(beside_weights(normed), source, context, decoding=cache is not None)
            aux = aux | of_experts
            branch = beside_weights(branch)
            if spec.post_mlp_norm:
                branch = self.post_ffw_norm(branch)
            y = self._added(y, branch, subkey(context.dropout_key, 2))

        if spec.layer_input:
            assert context.layer_inputs is not None
            y = self._added(y, self.layer_input(y, context.layer_inputs), None)
        if spec.scales_output:
            y = self.output_scale(y)
        if self.execution.record_activations:
            aux = aux | _activation_statistics(y)
        return Outcome(y, cache, aux, lent)

    def _feed_forward(
        self, x: jax.Array, before_norm: jax.Array, context: Context, decoding: bool
    ) -> tuple[jax.Array, Aux]:
        if not self.spec.moe:
            return self.mlp(x), {}
        if self.spec.separate_moe_norms:
            router_input = self.router_norm(before_norm.astype(jnp.float32)) * x.shape[-1] ** -0.5
            routed_input = self.execution.beside_weights(self._constrain(self.pre_experts_norm(before_norm)))
            y, aux = self.MoeBlock_0(routed_input, context.segment_ids, decoding, router_input)
            return self.post_experts_norm(y) + self.post_shared_experts_norm(self._shared_experts(x)), aux
        y, aux = self.MoeBlock_0(x, context.segment_ids, decoding)
        return y + self._shared_experts(x) if self.spec.mlp else y, aux

    def _shared_experts(self, x: jax.Array) -> jax.Array:
        if self.spec.gates_shared_experts:
            return self.shared_expert_gate(x) * self.shared_experts(x)
        return self.shared_experts(x)

    def _added(self, x: jax.Array, branch: jax.Array, dropout_key: jax.Array | None) -> jax.Array:
        if self.branch_scale != 1:  # In float32, where the scale itself is not rounded.
            branch = (branch.astype(jnp.float32) * self.branch_scale).astype(branch.dtype)
        return x + self._constrain(dropout(branch, self.dropout_rate, dropout_key))

    def _constrain(self, x: jax.Array) -> jax.Array:
        return self.execution.layout.constrain(x, RESIDUAL)


class _FixedScale(nnx.Module):
    def __init__(self) -> None:
        self.factor = freeze(declare((1,), (None,), ONES, "vector"))

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x * self.factor[...].astype(jnp.float32)).astype(x.dtype)


def _activation_statistics(y: jax.Array) -> Aux:
    y = jax.lax.stop_gradient(y).astype(jnp.float32)
    return {"activ_mean": y.mean(), "activ_stdev": y.std(), "activ_fraction_zero": jnp.mean(y == 0)}


class Depth(nnx.Module):
    """As in DeepSeek-V3: joins the previous depth's output with the next token's embedding, and runs a block."""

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
        y, _, aux, _ = self.block(x, context)
        return self.final_norm(y), aux
