"""Multi-token prediction against its formula."""

import jax
import numpy as np
import pytest

from MaxText.model.execution import Context
from MaxText.model.stack import Stack
from tests import kit

KEYS = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 0.3, "base_num_decoder_layers": 1}


def test_the_objective_follows_the_formula_one_document_at_a_time():
    job = kit.job(**KEYS)
    rng = np.random.default_rng(0)
    model = job.model
    batch = kit.packed_batch(rows=3)
    params = jax.tree.map(lambda leaf: rng.normal(0.05, 0.3, leaf.shape).astype(np.float32), model.abstract_params())
    block = jax.jit(lambda *inputs: Stack(model.spec.groups[0], model.spec, model.execution).once(*inputs)[0])
    trunk = jax.jit(model.hidden)

    def norm(x, weights):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * weights["scale"]

    losses = [[], [], []]
    for row, segments in enumerate(batch.segment_ids):
        for segment in set(segments) - {0}:
            size = np.sum(segments == segment)
            # Each document is alone, at the start of a sequence. What follows it cannot affect it.
            inputs, targets = (np.resize(part[row, segments == segment], 18) for part in (batch.inputs, batch.targets))
            hidden = np.asarray(trunk(params, inputs[None, :16], Context(np.arange(16)[None]))[0][0])
            for depth in range(3):
                if depth:
                    own = params["mtp"][f"depth_{depth}"]
                    embedded = params["token_embedder"]["embedding"][inputs[depth:][:16]]
                    joined = np.hstack([norm(embedded, own["embedding_norm"]), norm(hidden, own["hidden_norm"])])
                    x = (joined @ own["projection"]["kernel"])[None]
                    hidden = norm(
                        np.asarray(block(own["block"], x, Context(depth + np.arange(16)[None])))[0], own["final_norm"]
                    )
                logits = hidden @ model.head_kernel(params)
                losses[depth] += [
                    np.log(np.exp(logits[i]).sum()) - logits[i, targets[i + depth]] for i in range(size - depth)
                ]

    main, first, second = map(np.mean, losses)
    sums = jax.tree.map(
        lambda total: total / len(losses[0]), jax.jit(job.train_step.objective)(params, {}, batch, None)
    )
    ours = [sums.loss, sums.metrics["learning/mtp_1_loss"], sums.metrics["learning/mtp_2_loss"], sums.objective]
    kit.assert_close(ours, [main, first, second, main + 0.15 * (first + second)])


@pytest.mark.slow
def test_accumulation_and_the_mesh_change_nothing():
    keys = KEYS | {"mtp_num_layers": 1}
    split = kit.job(4, gradient_accumulation_steps=2, ici_tensor_parallelism=2, remat_policy="full", **keys)
    kit.assert_close(kit.loss_and_gradients(split), kit.loss_and_gradients(kit.job(**keys)))
