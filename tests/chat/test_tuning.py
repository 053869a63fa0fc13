"""SFT, LoRA and DPO as runs, and talking to what they give."""

import io
import json
import math
import re

import jax
import numpy as np
import pytest

from MaxText import cli, pytrees
from MaxText.errors import Refusal
from MaxText.model.execution import Context
from MaxText.model.lora import DOWN, UP, is_adapter
from MaxText.store import trees
from tests import kit
from tests.chat import material
from tests.chat.material import exchange, turn

LORA = {"enable_lora": True, "lora_rank": 2, "lora_alpha": 6}
EXPERTS = {"decoder_block": "mistral", "num_experts": 4, "num_experts_per_tok": 2}


def stored(run):
    items = trees.find_items(str(run))
    here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    shapes = jax.tree.map(lambda leaf: leaf.update(sharding=here), trees.stored_shapes(items))
    return jax.device_get(pytrees.flat(trees.restore(items, shapes)))


def with_live_adapters(model):
    """Returns first weights in which the second factors are not zero."""
    rng = np.random.default_rng(0)
    leaves = pytrees.flat(model.init(0))
    for name in filter(lambda name: name.endswith(UP), list(leaves)):
        leaves[name] = jax.device_put(rng.normal(0, 0.1, leaves[name].shape).astype("f"), leaves[name].sharding)
    return pytrees.nested(leaves)


def gradients(job):
    state = job.train_step.initial_state(with_live_adapters(job.model))
    batch = jax.device_put(kit.packed_batch(), job.batch_sharding(job.plan.rows))
    return jax.device_get(jax.jit(job.train_step.gradients)(state, batch)[1])


@pytest.mark.slow
def test_adapters_act_as_their_product_added_to_the_matrix():
    model = kit.job(**LORA, lora_module_path="wo|query").model
    leaves = jax.device_get(pytrees.flat(with_live_adapters(model)))
    merged = {name: leaf for name, leaf in leaves.items() if not is_adapter(name)}
    for name, equation in {"mlp/wo": "ilr,rlo->ilo", "self_attention/query": "ilr,rlhd->ilhd"}.items():
        name = f"decoder/layers/{name}/kernel"
        merged[name] = merged[name] + 3 * np.einsum(equation, leaves[name + DOWN], leaves[name + UP])
    ids = kit.packed_batch().inputs
    context = Context(np.broadcast_to(np.arange(16), ids.shape))
    assert len(leaves) == len(merged) + 4
    kit.assert_close(
        jax.jit(model.logits)(pytrees.nested(leaves), ids, context),
        jax.jit(model.with_adapters(None).logits)(pytrees.nested(merged), ids, context),
    )


def test_frozen_weights_have_their_own_type_and_neither_a_state_nor_a_reference_copy():
    state = kit.job(**LORA, **EXPERTS, frozen_weight_dtype="bfloat16", use_dpo=True).train_step.abstract_state
    types = {name.split("/", 3)[-1]: str(leaf.dtype) for name, leaf in pytrees.flat(state.params).items()}
    assert (types["MoeBlock_0/wo"], types["MoeBlock_0/wo_lora_a"]) == ("bfloat16", "float32")
    assert types["MoeBlock_0/gate/kernel"] == "float32" and "MoeBlock_0/gate/kernel_lora_a" not in types
    kept = pytrees.flat({"optimizer": state.opt_state, "reference": state.buffers["objective"]})
    assert all(is_adapter(name) for name, leaf in kept.items() if leaf.ndim) and any("reference" in n for n in kept)


@pytest.mark.slow
def test_no_gradient_is_formed_for_a_frozen_matrix_or_head():
    def products(**keys):
        """The sizes of the results of the step's matrix products."""
        text = kit.job(2, remat_policy="none", base_mlp_dim=56, **keys).lower().as_text()
        shapes = re.findall(r"dot_general.*-> tensor<([\dx]+)xf32>", text)
        return {math.prod(map(int, shape.split("x"))) for shape in shapes}

    assert {32 * 56, 32 * 264} <= products() - products(**LORA)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (LORA | {"lora_module_path": "q_proj"}, "matches none of the matrices: decoder/layers/mlp/wi_0/kernel"),
        (LORA | {"lora_module_path": "("}, "not a regular expression"),
        ({"lora_rank": 4}, "has no effect without enable_lora"),
        ({"frozen_weight_dtype": "bfloat16"}, "nothing is frozen"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(keys, message):
    with pytest.raises(Refusal, match=message):
        kit.job(**keys)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        (
            {"fused_mlp": True},
            {"ici_tensor_parallelism": 2, "gradient_accumulation_steps": 2, "per_device_batch_size": 0.5},
        ),
        (EXPERTS, {"ici_expert_parallelism": 2}),
        pytest.param({}, {"ici_pipeline_parallelism": 2}, marks=pytest.mark.exhaustive),
        pytest.param({}, {"ici_context_parallelism": 2, "scan_layers": False}, marks=pytest.mark.exhaustive),
    ],
)
def test_adapters_get_the_same_gradients_on_eight_devices(model, mesh):
    kit.assert_close(gradients(kit.job(8, **LORA, **model, **mesh)), gradients(kit.job(**LORA, **model)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{}, LORA | {"frozen_weight_dtype": "bfloat16", "token_cache": False}], ids=["all", "lora"]
)
def test_tuning_resumes_bit_for_bit(base, tmp_path, keys):
    records = [{"prompt": f"{n}?", "completion": "x" * (n % 9 + 1)} for n in range(40)]
    keys = keys | {"grain_train_files": material.write(tmp_path / "chat.jsonl", records)}
    keys |= {"learning_rate_schedule_steps": 6, "eval_interval": 3, "eval_holdout_fraction": 0.2}
    straight = material.tune(tmp_path, base, run_name="straight", **keys).folder
    material.tune(tmp_path, base, steps=3, **keys)
    resumed = material.tune(tmp_path, base, **keys).folder
    assert kit.metric(resumed) == kit.metric(straight)
    kit.assert_close(stored(resumed), stored(straight), 0)
    with kit.on_devices(1):
        assert cli.main(["eval", f"load_parameters_path={resumed}", f"eval_output_file={tmp_path}/scores.json"]) == 0
    loss = json.loads((tmp_path / "scores.json").read_text())["eval/avg_loss"]
    assert loss == pytest.approx(kit.metric(resumed, "eval/avg_loss")[-1][1], rel=1e-4)
    with pytest.raises(Refusal, match="chat_template"):
        material.tune(tmp_path, base, steps=7, **keys | {"chat_template": material.WITH_TOOLS})


@pytest.mark.slow
def test_a_base_model_gets_a_template_with_its_tokens_and_answers_as_it_was_taught(base, tuned):
    model = kit.load(tuned)
    assert model.logits([[1]]).shape[-1] == 260
    assert model.chat([turn("user", "warp?")]) == "weft"
    assert model.chat([*exchange("reed?", "beats"), turn("user", "why?")], max_new_tokens=2) == "fi"
    with pytest.raises(Refusal, match="messages, turn 1 has the role 'boss'"):
        model.chat([turn("boss", "warp?")])
    with pytest.raises(Refusal, match="but the context has 64"):
        model.chat([turn("user", "warp?" * 20)])
    with pytest.raises(Refusal, match="no chat template"):
        kit.load(base).chat([turn("user", "warp?")])


@pytest.mark.slow
def test_the_chat_command_keeps_the_conversation_and_decode_takes_single_turns(tuned, monkeypatch, capsys):
    keys = [f"load_parameters_path={tuned}", f"jax_cache_dir={kit.JAX_CACHE}"]
    monkeypatch.setattr("sys.stdin", io.StringIO("reed?\n\nwhy?\n/new\nwarp?\n/exit\nreed?\n"))
    with kit.on_devices(1):
        assert cli.main(["chat", *keys]) == 0
        assert capsys.readouterr().out.endswith("\nbeats\nfirm\nweft\n")
        assert cli.main(["decode", *keys, "use_chat_template=true", "prompt=warp?"]) == 0
    assert "Input `warp?` -> `weft`" in capsys.readouterr().out


@pytest.mark.slow
def test_dpo_with_adapters_on_messages_starts_at_ln_2_and_changes_the_answer(tuned, tmp_path):
    records = [{"prompt": "warp?", "chosen": [turn("assistant", "beats")], "rejected": [turn("assistant", "weft")]}]
    files = {"grain_train_files": material.write(tmp_path / "pairs.jsonl", records)}
    samples = {"eval_interval": 20, "eval_prompts": ["a"], "max_new_tokens": 2, "ema_decay": 0.5}
    run = material.tune(tmp_path, tuned, "dpo", steps=20, **LORA | files | samples).folder
    losses = kit.metric(run)
    assert losses[0][1] == pytest.approx(math.log(2)) and losses[-1][1] < 0.2
    before, after = stored(tuned), stored(run)
    frozen = [name for name in after if name.startswith("params/") and not is_adapter(name)]
    for name in frozen:  # Under LoRA, the layers are the first axis.
        np.testing.assert_array_equal(after[name].swapaxes(0, 1) if "/layers/" in name else after[name], before[name])
    assert kit.load(run).chat([turn("user", "warp?")], 4) != "weft"


@pytest.mark.slow
def test_a_short_model_gets_room_to_decode_and_only_tokens_that_the_tokenizer_has(tmp_path):
    kit.write_corpus(tmp_path / "corpus.jsonl")
    run = kit.train(tmp_path, grain_train_files=str(tmp_path / "corpus.jsonl"), vocab_size=2048, steps=1).folder
    hot = {"decode_sampling_strategy": "weighted", "decode_sampling_temperature": 50}
    (text,) = kit.load(run, max_target_length=64).generate("a", **hot)
    assert len(text) > 20 and not any(f"<{digit}" in text for digit in "123456789")
