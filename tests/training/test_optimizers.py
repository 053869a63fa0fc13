"""The update rules, the schedules and the loss scale against their formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.pytrees import flat
from MaxText.training import guards
from MaxText.training.groups import build_optimizer
from tests import kit
from tests.training.test_step import rates

MODEL = kit.job().model
WEIGHTS = {"params": MODEL.weights}


def random_tree(seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda weight: rng.normal(size=weight.stored_shape).astype(np.float32), WEIGHTS)


def last_update(steps=1, **keys):
    optimizer = build_optimizer(kit.config(**keys).optimizer, WEIGHTS, MODEL.execution)
    params = random_tree(0)
    state = optimizer.init(params)
    update = jax.jit(optimizer.update)
    for step in range(steps):
        updates, state = update(random_tree(step + 1), state, params)
    return flat(updates), state


def test_adam_pax_is_adamw_with_corrected_moments():
    (pax, pax_state) = last_update(3, opt_type="adam_pax")
    (adamw, state) = last_update(3)
    kit.assert_close(pax, adamw)
    kit.assert_close(pax_state[0].mu, jax.tree.map(lambda mu: mu / (1 - 0.9**3), state[0].mu))


def test_sgd_follows_the_gradient():
    kit.assert_close(last_update(opt_type="sgd")[0], jax.tree.map(np.negative, flat(random_tree(1))))


def test_masked_weights_do_not_decay():
    masked, decayed, plain = (
        last_update(**keys)[0] for keys in ({"adamw_mask": ["norm"]}, {}, {"adam_weight_decay": 0})
    )
    kit.assert_close(masked, {name: plain[name] if "norm" in name else decayed[name] for name in masked})


def test_the_first_moment_has_its_own_type():
    moments = last_update(mu_dtype="bfloat16")[1][0]
    assert [{leaf.dtype.name for leaf in jax.tree.leaves(tree)} for tree in moments[1:]] == [{"bfloat16"}, {"float32"}]


def test_muon_orthogonalises_each_layers_matrices_and_leaves_the_rest_to_adam():
    muon, adam = (last_update(opt_type=kind, adam_weight_decay=0)[0] for kind in ("muon", "adamw"))
    grads = flat(random_tree(1))
    for name, update in muon.items():
        if "/layers/" not in name or "norm" in name:
            kit.assert_close(update, adam[name])
            continue
        rows = 32 if "/out/" in name else len(update)
        update, grad = (np.reshape(x[:, 1], (rows, -1)) for x in (update, grads[name]))
        left, _, right = np.linalg.svd(grad, full_matrices=False)
        spectrum = -left.T @ update @ right.T / (0.2 * max(grad.shape) ** 0.5)
        np.testing.assert_allclose(spectrum, np.diag(np.diag(spectrum)), atol=1e-3)
        assert 0.65 < np.median(np.diag(spectrum)) < 1.2


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("linear", [1 - 0.5 * step / 18 for step in range(18)]), ("constant", [1] * 18), ("wsd", [1] * 17 + [0.75])],
)
def test_schedules(kind, expected):
    assert rates(20, 21, lr_schedule_type=kind, cosine_learning_rate_final_fraction=0.5) == pytest.approx(
        [0, 0.5, *expected, 0]
    )


def test_float16_skips_an_overflow_halves_its_scale_and_then_follows_float32():
    job = kit.job(dtype="float16", warmup_steps=0)
    batch = kit.packed_batch()
    state = job.train_step.initial_state(job.model.init(0))
    step = job.train_step.jitted()
    before = jax.tree.map(np.array, state.params)
    state.buffers["loss_scale"]["scale"] *= 2.0**20
    state, metrics = step(state, batch)
    kit.assert_close(state.params, before, 0)
    assert (float(state.buffers["loss_scale"]["scale"]), bool(metrics["learning/skipped"])) == (2.0**34, False)
    kit.assert_close(kit.loss_and_gradients(job), kit.loss_and_gradients(kit.job()), 0.01)


def test_the_loss_scale_grows_after_calm_steps_and_gives_up_at_one():
    assert guards.adapt_loss_scale({"scale": jnp.float32(8), "calm_steps": 1999}, 1.0, 1.0)[1]["scale"] == 16
    assert not guards.adapt_loss_scale({"scale": jnp.float32(1), "calm_steps": 0}, 1.0, jnp.inf)[0]


@pytest.mark.peer
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.1), ("fp8", 0.35)])
def test_quantized_gradients_are_near_the_exact_ones(kind, error):
    pytest.importorskip("qwix")
    job = kit.job(quantization=kind)
    kit.assert_close(kit.loss_and_gradients(job), kit.loss_and_gradients(kit.job()), error)
    program = job.lower().as_text()
    assert {"int8": "xi8>", "fp8": "f8E5M2"}[kind] in program
    assert kit.job(quantization=kind, quantization_local_shard_count=2).lower().as_text() != program
