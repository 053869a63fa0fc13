"""Parameter groups and Muon, against Optax's rules for each weight by itself."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.model.execution import Context
from MaxText.pyconfig.files import defaults
from MaxText.pytrees import flat
from MaxText.training import resume_check
from tests import kit
from tests.training.test_optimizers import last_update, random_tree

GROUPS = [
    {"match": "embedding", "learning_rate_scale": 30, "weight_decay": 0, "b1": 0.5},
    {"match": "query|embedder", "learning_rate_scale": 0.5, "b1": 0.7},
    {"match": "vector", "weight_decay": 0.3, "b2": 0.8},
]
EXPERTS = {"decoder_block": "mistral", "num_experts": 4, "num_experts_per_tok": 2}


def alone(rule, name, steps=3):
    """Returns a rule's last update of one weight."""
    param = flat(random_tree(0))[name]
    state = rule.init(param)
    for step in range(steps):
        update, state = rule.update(flat(random_tree(step + 1))[name], state, param)
    return update


@pytest.mark.parametrize("kind", ["adamw", pytest.param("adam_pax", marks=pytest.mark.slow)])
def test_each_weight_follows_the_first_entry_that_matches_it(kind):
    updates, state = last_update(3, opt_type=kind, param_groups=GROUPS)
    expected = {
        "params/token_embedder/embedding": optax.adamw(30, 0.5, 0.95, weight_decay=0),
        "params/decoder/layers/self_attention/query/kernel": optax.adamw(0.5, 0.7, 0.95, weight_decay=0.1),
        "params/decoder/decoder_norm/scale": optax.adamw(1, 0.9, 0.8, weight_decay=0.3),
        "params/decoder/logits_dense/kernel": optax.adamw(1, 0.9, 0.95, weight_decay=0.1),
    }
    for name, rule in expected.items():
        kit.assert_close(updates[name], alone(rule, name))
    assert flat(state).keys() == flat(last_update(opt_type=kind)[1]).keys()


@pytest.mark.slow
@pytest.mark.parametrize(("rms", "scale"), [(0.3, 0.3 * 48**0.5), (None, 1.5**0.5)])
def test_muons_keys(rms, scale):
    keys = {"opt_type": "muon", "muon_beta": 0.6, "muon_weight_decay": 0.02, "muon_consistent_rms": rms}
    name = "params/decoder/layers/mlp/wi_0/kernel"
    sides = optax.contrib.MuonDimensionNumbers(0, 2)
    direction = optax.contrib.scale_by_muon(beta=0.6, weight_dimension_numbers=sides)
    rule = optax.chain(direction, optax.scale(scale), optax.add_decayed_weights(0.02), optax.scale(-1))
    kit.assert_close(last_update(3, **keys)[0][name], alone(rule, name), 1e-4)


def muon_update(devices, **keys):
    job = kit.job(devices, opt_type="muon", adam_weight_decay=0, **keys)
    grads = {"params": jax.tree.map(lambda leaf: leaf.astype("float32"), job.model.init(1))}
    rule = job.train_step.optimizer
    return flat(jax.device_get(jax.jit(lambda grads: rule.update(grads, rule.init(grads), grads)[0])(grads)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        ({"base_emb_dim": 36, "mtp_num_layers": 1}, {"ici_tensor_parallelism": 2}),
        (EXPERTS, {"ici_expert_parallelism": 2, "ici_data_parallelism": 2}),
    ],
)
def test_eight_devices_share_out_the_matrices_and_give_the_update_of_one(model, mesh):
    alone = muon_update(1, **model)
    kit.assert_close(muon_update(8, **model, **mesh), alone, 1e-4)
    for name in [name for name in alone if name.startswith("params/mtp") and name.endswith("wo/kernel")]:
        values = np.linalg.svd(alone[name] / (0.2 * 48**0.5), compute_uv=False)
        assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.slow
def test_bfloat16_changes_muons_update_by_a_few_percent():
    exact, rounded = (muon_update(1, dtype=dtype) for dtype in ("float32", "bfloat16"))
    errors = [np.linalg.norm(rounded[name] - exact[name]) / np.linalg.norm(exact[name]) for name in exact]
    assert 0 < max(errors) < 0.05


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"param_groups": [{"match": "q_proj"}]}, "'q_proj' matches no weight"),
        ({"param_groups": [{"match": "head", "lr": 2}]}, "param_groups"),
        (
            {"param_groups": [{"match": "head", "b1": 0.5}], "opt_type": "sgd"},
            "sets b1, which opt_type=sgd does not have",
        ),
        ({"zero_init_output_projections": True, "use_post_ffw_norm": True}, "a norm follows"),
    ],
)
def test_what_cannot_work_is_refused(keys, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        kit.job(**keys)


@pytest.mark.slow
def test_new_blocks_pass_their_input_on_and_each_groups_update_is_logged(tmp_path):
    keys = {"zero_init_output_projections": True, "decoder_block": "llama2"}
    model = kit.job(**keys).model
    params = model.init(0)
    ids = np.arange(16)[None]
    context = Context(ids)
    kit.assert_close(model.hidden(params, ids, context)[0], model.finish(params, model.embed(params, ids, context)))

    keys |= {"warmup_steps": 0, "adam_weight_decay": 0, "learning_rate_schedule_steps": 6, "opt_type": "muon"}
    keys["param_groups"] = [{"match": "head", "learning_rate_scale": 0.5}, {"match": "query", "b1": 0.5}]
    straight = kit.train(tmp_path, run_name="straight", **keys).folder
    # Adam's first update is the rate for every entry, and a query has no gradient while the output matrix is zero.
    assert kit.metric(straight, "learning/update_rms/head")[0][1] == pytest.approx(0.005, rel=0.01)
    assert [size > 0 for _, size in kit.metric(straight, "learning/update_rms/1")[:2]] == [False, True]
    assert kit.metric(straight, "learning/update_rms/others")
    kit.train(tmp_path, steps=3, **keys)
    assert kit.metric(kit.train(tmp_path, **keys).folder) == kit.metric(straight)
    with kit.on_devices(1):
        assert cli.main(["export", f"load_parameters_path={straight}", f"export_path={tmp_path}/hf"]) == 0


@pytest.mark.exhaustive
def test_a_run_that_kept_adams_moments_for_mtp_goes_on_with_them(tmp_path, monkeypatch):
    keys = {"opt_type": "muon", "mtp_num_layers": 1, "learning_rate_schedule_steps": 6, "base_num_decoder_layers": 1}
    with pytest.raises(Refusal, match="muon_include_mtp .* is no key to set"):
        kit.train(tmp_path, muon_include_mtp=False, **keys)
    describe = resume_check.describe

    def as_released(*arguments):
        described = describe(*arguments)
        del described["keys"]["muon_include_mtp"]
        return described

    with monkeypatch.context() as patch:
        patch.setattr(resume_check, "describe", as_released)
        patch.setitem(defaults(), "muon_include_mtp", False)
        straight = kit.train(tmp_path, run_name="straight", **keys).folder
        stored = Path(kit.train(tmp_path, steps=2, **keys).folder, "config.yml")
    stored.write_text(stored.read_text().replace("muon_include_mtp: false\n", ""))
    kit.train(tmp_path, steps=4, **keys)
    assert kit.metric(kit.train(tmp_path, **keys).folder) == kit.metric(straight)
