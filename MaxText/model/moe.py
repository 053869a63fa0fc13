"""The mixture-of-experts layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText import console
from MaxText.kernels.fp8 import Fp8
from MaxText.model.execution import Aux, Execution
from MaxText.model.experts import Experts, Kernels, weight_axes
from MaxText.model.mlp import activate, mlp_inits
from MaxText.model.router import Router, Routes, expert_capacity
from MaxText.model.spec import ModelSpec, MoeSpec
from MaxText.model.weights import ZEROS, declare


class Moe(nnx.Module):
    """Sends each token through the feed-forward layers that the router chooses, and adds up their outputs."""

    def __init__(self, spec: MoeSpec, model: ModelSpec, execution: Execution) -> None:
        self.spec = spec
        self.execution = execution
        quantized = execution.matmul.quantized
        if quantized and not isinstance(quantized, Fp8) and spec.kernel != "dense":
            console.warn_once(
                f"this quantization does not reach the routed experts, which multiply in {execution.dtype}. "
                "quantization=fp8_full does."
            )
        self.gate = Router(spec, model, execution)
        expert_axis, embed_axis, hidden_axis = weight_axes(execution)
        first, last = mlp_inits(spec.hidden, model)
        inward = (spec.experts, model.embed, spec.hidden), (expert_axis, embed_axis, hidden_axis)
        outward = (spec.experts, spec.hidden, model.embed), (expert_axis, hidden_axis, embed_axis)
        self.input_names = tuple(f"wi_{index}" for index in range(len(spec.activations)))
        for name in self.input_names:
            setattr(self, name, declare(*inward, first, "matrix", input_axes=(1,), batch_axes=(0,)))
        self.wo = declare(*outward, last, "matrix", input_axes=(1,), batch_axes=(0,))
        self.bias_names = tuple(f"{name}_bias" for name in self.input_names if spec.expert_bias)
        for name in self.bias_names:
            setattr(self, name, declare((spec.experts, spec.hidden), (expert_axis, hidden_axis), ZEROS, "vector"))
        if spec.expert_bias:
            self.wo_bias = declare((spec.experts, model.embed), (expert_axis, embed_axis), ZEROS, "vector")

    def __call__(self, x: jax.Array, segment_ids: jax.Array | None, decoding: bool) -> tuple[jax.Array, Aux]:
        """Takes and returns [batch, length, embed]."""
        spec = self.spec
        routes, aux = self.gate(x, segment_ids, decoding)
        inward = tuple(getattr(self, name)[...] for name in self.input_names)
        biases = tuple(getattr(self, name)[...] for name in self.bias_names)
        kernels = Kernels(inward, biases, self.wo[...])
        has_capacity = spec.capacity_factor and not decoding
        if spec.kernel != "dense":
            y = Experts(spec, self.execution, decoding).on_the_mesh(x, routes, kernels)
        elif has_capacity:
            y = Experts(spec, self.execution, decoding, expert_capacity(spec, x.shape[1])).on_the_mesh(
                x, routes, kernels
            )
        else:
            y = _every_expert(spec, self.execution, x, routes, kernels)
        if spec.expert_bias:
            _, output_weights = _weights_by_expert(spec, routes)
            y += self.execution.matmul.wide("ble,ed->bld", output_weights, self.wo_bias[...]).astype(y.dtype)
        return checkpoint_name(y, "mlpwo"), aux


def _weights_by_expert(spec: MoeSpec, routes: Routes) -> tuple[jax.Array, jax.Array]:
    """Returns the routing weights [batch, length, experts], and the factors on the experts' outputs."""
    chosen = jax.nn.one_hot(routes.experts, spec.experts)
    weights = jnp.sum(chosen * routes.weights[..., None], axis=2)
    return weights, chosen.sum(2) if spec.weighs_input else weights


def _every_expert(spec: MoeSpec, execution: Execution, x: jax.Array, routes: Routes, kernels: Kernels) -> jax.Array:
    """The reference: every expert sees every token, and most results get weight 0."""
    weights, output_weights = (each[..., None].astype(x.dtype) for each in _weights_by_expert(spec, routes))
    projections = [execution.matmul(x, kernel.swapaxes(0, 1)) for kernel in kernels.inward]
    if spec.weighs_input:
        projections = [projection * weights for projection in projections]
    for index, bias in enumerate(kernels.biases):
        projections[index] += bias.astype(x.dtype)
    hidden = activate(projections, spec, execution) * output_weights
    axes = ("activation_batch_no_exp", "activation_length", "activation_exp", "activation_mlp")
    return execution.matmul(execution.layout.constrain(hidden, axes), kernels.down, 2)
