"""Looks inside one step: the loss of each token, and the gradient norm of each layer."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText import pytrees
from MaxText.data.batch import Batch
from MaxText.kernels.compiler import compile_program
from MaxText.kernels.dropout import subkey
from MaxText.model.execution import Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.training.distillation import plain
from MaxText.training.job import Job
from MaxText.training.state import TrainState
from MaxText.training.step import TrainStep


def diagnose(job: Job, state: TrainState, batch: Batch) -> tuple[np.ndarray, dict[str, float]]:
    """Returns each token's weighted cross-entropy [rows, length], and the gradient norms in the model's order."""
    step = job.train_step
    layout = job.model.execution.layout

    def look(state: TrainState, batch: Batch) -> tuple[jax.Array, dict[str, jax.Array]]:
        grads = step.units.scaled(step.gradients(state, batch)[1])
        return _token_losses(step, state, plain(batch), job.config.batch.max_target_length), _squares(job.model, grads)

    jitted = jax.jit(look, out_shardings=layout.sharding())
    program = compile_program(lambda: jitted.trace(state, batch), layout.device, job.compiler_options)
    losses, squares = jax.device_get(program(state, batch))
    names = sorted(squares, key=lambda name: ("embedder" not in name, not name.startswith("layer_"), name))
    return losses, {name: float(np.sqrt(squares[name])) for name in names}


def _token_losses(step: TrainStep, state: TrainState, batch: Batch, length: int) -> jax.Array:
    """Runs the micro batches as training does, so that dropout draws the same masks."""
    model = step.model
    params = state.params["params"]

    def of_micro_batch(inputs: tuple[Batch, Any]) -> jax.Array:
        rows, index = inputs
        sequences = jax.tree.map(lambda x: x.reshape(-1, length), rows)  # A preference pair is two sequences.
        context = Context(sequences.positions, sequences.segment_ids, subkey(step.dropout_key(state), index))
        hidden, _ = model.hidden(params, sequences.inputs, context)
        losses = model.head.token_losses(hidden, model.head_kernel(params), sequences.targets, sequences.loss_weights)
        return losses.reshape(rows.inputs.shape)

    losses = jax.lax.map(of_micro_batch, (step.micro_batches(batch), jnp.arange(step.accumulation)))
    return losses.swapaxes(0, 1).reshape(batch.inputs.shape)


def _squares(model: Transformer, grads: Tree) -> dict[str, jax.Array]:
    """Returns the sum of squares for each layer, and for each part outside the layers."""
    layers_of: dict[tuple[str, ...], range] = {}  # By the path of each stacked part of a block.
    first_layer = 0
    for group, stack in model.stacks.items():
        stop = first_layer + stack.spec.repeats * len(stack.blocks)
        for place, (suffix, block) in enumerate(stack.blocks.items()):
            for name in block.weights:
                layers_of["decoder", group, name + suffix] = range(first_layer + place, stop, len(stack.blocks))
        first_layer = stop

    sums: dict[str, Any] = collections.defaultdict(float)
    for name, grad in pytrees.flat(grads).items():
        path = tuple(name.split("/"))
        squares = jnp.square(grad.astype(jnp.float32))
        if path[:3] not in layers_of:
            sums[path[1] if path[0] == "decoder" else path[0]] += squares.sum()
            continue
        by_layer = squares.sum([axis for axis in range(grad.ndim) if axis != model.execution.layer_axis])
        for layer, total in zip(layers_of[path[:3]], jnp.unstack(by_layer), strict=True):
            sums[f"layer_{layer:03d}"] += total
    return dict(sums)
