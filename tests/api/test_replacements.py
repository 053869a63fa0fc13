"""`api.train(optimizer=, objective=, dataset=)`."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from MaxText import api
from MaxText.pyconfig import Request, load
from MaxText.pyconfig.extensions import Extensions
from MaxText.pytrees import flat
from MaxText.training.job import build_job
from tests import kit, mishaps


def job_with(devices=1, keys=(), **replacements):
    extensions = Extensions()
    for part, value in replacements.items():
        extensions.replace(part, "a test", lambda *_, value=value: value)
    keys = dict(keys)
    rows = kit.ROWS / devices / keys.get("gradient_accumulation_steps", 1)
    config = load(Request(overrides=kit.TINY | {"per_device_batch_size": rows} | keys, extensions=extensions))
    return build_job(config, jax.devices()[:devices])


def with_blocks():
    """An optimizer whose state is shaped as Shampoo's: square blocks, under names of its own, and an empty array."""

    def init(params):
        blocks = [jnp.zeros((math.ceil(param.size / 64), 8, 8)) for param in jax.tree.leaves(params)]
        return {"blocks": blocks, "unused": jnp.zeros((0, 3))}

    return optax.GradientTransformation(init, lambda updates, state, params=None: (updates, state))


def test_optimizer_state_of_any_shape_is_spread_over_the_mesh():
    optimizer = optax.chain(with_blocks(), optax.adafactor(0.01, min_dim_size_to_factor=8))
    wide = {"base_emb_dim": 256, "base_mlp_dim": 512, "vocab_size": 1024}
    state = flat(job_with(8, wide, optimizer=optimizer).train_step.abstract_state.opt_state)
    # A norm's scale is whole on every device, and so is its moment.
    large = {name: leaf for name, leaf in state.items() if leaf.size >= 512 and not name.endswith("/scale")}
    assert {name.split("/")[1] for name in large if name.startswith("0/")} == {"blocks"}
    assert any("v_row" in name for name in large) and any("v_col" in name for name in large)
    for name, leaf in large.items():
        assert math.prod(leaf.sharding.shard_shape(leaf.shape)) == leaf.size // 8, name
    assert tuple(state["1/0/v_row/decoder/layers/mlp/wi_0/kernel"].sharding.spec) == ("fsdp", None)


def test_an_optimizer_has_its_own_rate_resumes_exactly_and_is_missed_by_name(run, capsys):
    def optimizer():
        return optax.chain(with_blocks(), optax.add_noise(1e-6, 0.55, jax.random.key(0)), optax.sgd(0.5))

    events = []
    run.through_api(optimizer=optimizer(), callbacks=[events.append], gradient_clipping_threshold=0, adam_b1=0.5)
    errors = capsys.readouterr().err
    assert "adam_b1 has no effect" in errors and "learning_rate has no effect" in errors
    change = jax.tree.map(np.subtract, events[1].params, events[0].params)
    distance = math.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(change)))
    assert distance == pytest.approx(0.5 * events[1].metrics["learning/grad_norm"], rel=0.03)  # But for the noise.

    resumed = run.copy(run.folder / "resumed", without=[4, 5])
    for other in (None, optax.sgd(0.5)):
        with pytest.raises(api.Refusal, match=r"optimizer: from api.train\(optimizer=\).* then"):
            resumed.through_api(optimizer=other)
    resumed.through_api(optimizer=optimizer(), gradient_clipping_threshold=0)
    kit.assert_close(mishaps.arrays(resumed.checkpoint(5)), mishaps.arrays(run.checkpoint(5)), 0)


@pytest.mark.slow
def test_cross_entropy_as_an_objective_is_the_built_in_loss_under_accumulation_on_a_mesh():
    keys = {"gradient_accumulation_steps": 2, "ici_tensor_parallelism": 2, "z_loss_multiplier": 0.01}
    job = job_with(4, keys, objective=lambda output, batch: output.cross_entropy)
    kit.assert_close(kit.loss_and_gradients(job), kit.loss_and_gradients(kit.job(z_loss_multiplier=0.01)))


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"objective": lambda output, batch: output.cross_entropy.mean()}, r"one value for each token, \[8, 16\]"),
        ({"objective": lambda output, batch: (output.cross_entropy, {"loss": 0})}, "maxloom's own metrics"),
        ({"objective": api.Objective(print, {"teacher": "absent"})}, "The teacher absent is neither"),
        ({"objective": "mse"}, "Give a function"),
        ({"optimizer": optax.adam}, "Give an Optax transformation"),
    ],
)
def test_a_wrong_replacement_is_refused(replacements, message):
    with pytest.raises(api.Refusal, match=message):
        job_with(**replacements).lower()


def test_a_step_from_a_file_cannot_stand_in_for_one_with_an_objective(run):
    with pytest.raises(api.Refusal, match="holds a step without this optimizer or objective"):
        run.through_api(objective=lambda output, batch: output.cross_entropy, compiled_trainstep_file="step.bin")


def test_a_dataset_trains_as_the_file_of_its_texts_and_is_guarded_on_a_resume(run, unbroken):
    texts = [json.loads(line)["text"] for line in run.corpus.read_text().splitlines()]
    run.through_api(dataset=texts, grain_train_files="", enable_data_shuffling=False)
    from_file = mishaps.Run(run.folder / "file", run.corpus).train(enable_data_shuffling=False)
    assert run.metric() == from_file.metric() != unbroken.metric()

    resumed = run.copy(run.folder / "resumed", without=[4, 5])
    with pytest.raises(api.Refusal, match=r"dataset: from api.train\(dataset=\).* then, from the keys now"):
        resumed.through_api(enable_data_shuffling=False)
    with pytest.raises(api.Refusal, match="dataset: .* with the content .* then, .* with the content"):
        resumed.through_api(dataset=texts[1:], grain_train_files="", enable_data_shuffling=False)


@pytest.mark.slow
def test_a_teacher_gives_its_own_logits_and_is_kept_in_the_checkpoint(run, unbroken):
    teacher = unbroken.copy(run.folder / "teacher")

    def loss(output, batch, teacher):
        return output.cross_entropy, {"teacher_loss": teacher.cross_entropy}

    objective = api.Objective(loss, {"teacher": teacher.path})
    run.through_api(objective=objective, base_emb_dim=16)
    alone = mishaps.Run(run.folder / "alone", run.corpus).train(load_parameters_path=str(teacher.path))
    assert run.metric("learning/teacher_loss")[0] == pytest.approx(alone.metric()[0], rel=1e-5)

    (teacher.path / "checkpoints").rename(run.folder / "gone")
    resumed = run.copy(run.folder / "resumed", without=[4, 5])
    resumed.through_api(objective=objective, base_emb_dim=16)
    assert resumed.metric("learning/teacher_loss") == run.metric("learning/teacher_loss")

    resumed = run.copy(run.folder / "other", without=[4, 5])
    other = api.Objective(loss, {"teacher": alone.path})
    with pytest.raises(api.Refusal, match="with teacher=.*alone"):
        resumed.through_api(objective=other, base_emb_dim=16)
    resumed.through_api(objective=other, base_emb_dim=16, allow_resume_changes=["plugins"])
    assert resumed.metric("learning/teacher_loss")[3] != run.metric("learning/teacher_loss")[3]
