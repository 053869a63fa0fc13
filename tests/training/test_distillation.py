"""Distillation against the plain formula, and through `train`."""

import json
import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

from MaxText import api, pytrees
from MaxText.data.batch import HostShard
from MaxText.data.build.loaders import open_data
from MaxText.data.teacher_logits import TeacherLogits, key_of
from MaxText.errors import Refusal
from MaxText.kernels import cross_entropy, soft_targets
from MaxText.model.execution import Context
from MaxText.pyconfig import Request
from MaxText.run.config import config_for_training
from MaxText.training import teaching
from MaxText.training.state import UNSAVED_TEACHER
from tests import kit, mishaps

STUDENT = {"base_emb_dim": 16, "base_num_decoder_layers": 1}
SOFT = {"distill_alpha": 0.7, "distill_temperature": 2.0}


@pytest.fixture
def keys(unbroken):
    return STUDENT | SOFT | {"distill_teacher_path": str(unbroken.path)}


def by_torch(student, teacher, batch, alpha, temperature, z_loss):
    """Returns the mean loss, and its gradient for the student's logits."""
    import torch
    from torch.nn.functional import cross_entropy, kl_div

    student = torch.tensor(np.asarray(student), dtype=torch.float64, requires_grad=True)
    teacher = torch.tensor(np.asarray(teacher), dtype=torch.float64)
    weights = torch.tensor(batch.loss_weights)
    hard = cross_entropy(student.transpose(1, 2), torch.tensor(batch.targets).long(), reduction="none")
    soft = kl_div((student / temperature).log_softmax(-1), (teacher / temperature).softmax(-1), reduction="none")
    losses = (1 - alpha) * hard + alpha * temperature**2 * soft.sum(-1) + z_loss * student.logsumexp(-1) ** 2
    loss = (losses * weights).sum() / weights.sum()
    loss.backward()
    return loss.item(), student.grad.float().numpy()


def by_jax(student, teacher, batch, alpha, temperature, z_loss):
    def loss(student):
        hard = -jax.numpy.take_along_axis(jax.nn.log_softmax(student), batch.targets[..., None], -1)[..., 0]
        log_p, log_q = (jax.nn.log_softmax(logits / temperature) for logits in (teacher, student))
        soft = (jax.numpy.exp(log_p) * (log_p - log_q)).sum(-1)
        losses = (1 - alpha) * hard + alpha * temperature**2 * soft + z_loss * jax.nn.logsumexp(student, -1) ** 2
        return (losses * batch.loss_weights).sum() / batch.loss_weights.sum()

    return jax.jit(jax.value_and_grad(loss))(student)


MESH = {"ici_tensor_parallelism": 2, "ici_fsdp_parallelism": 2, "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(
    ("formula", "devices", "own"),
    [
        (by_jax, 1, {"make_vocab_size_divisible_by": 128}),
        pytest.param(by_torch, 4, MESH | {"packing": False, "final_logits_soft_cap": 3.0}, marks=pytest.mark.peer),
        pytest.param(by_torch, 4, {"ici_sequence_parallelism": 2, "distill_temperature": 0.5}, marks=pytest.mark.peer),
    ],
)
def test_the_loss_and_the_gradients_are_those_of_the_formula(keys, unbroken, formula, devices, own):
    keys |= own | {"z_loss_multiplier": 0.01}
    job = kit.job(devices, **keys)
    batch = kit.packed_batch()
    batch.loss_weights[:, ::3] = 0
    teacher = job.train_step.teachers[UNSAVED_TEACHER]
    teachers_weights = teacher.load(job.config)
    state = job.train_step.initial_state(job.model.init(0)).with_teachers({UNSAVED_TEACHER: teachers_weights})
    with mock.patch.dict(cross_entropy.CHUNK_LOGITS, cpu=264 * 8):
        placed = jax.device_put(batch, job.batch_sharding(kit.ROWS))
        sums, grads = jax.jit(job.train_step.gradients)(state, placed)

    context = Context(batch.positions, batch.segment_ids)
    logits, pull_back = jax.vjp(
        jax.jit(lambda params: job.model.logits(params, batch.inputs, context)), state.params["params"]
    )
    teachers_logits = jax.jit(teacher.model.logits)(teachers_weights, batch.inputs, context)
    loss, slope = formula(logits, teachers_logits, batch, keys["distill_alpha"], keys["distill_temperature"], 0.01)
    assert sums.objective / batch.loss_weights.sum() == pytest.approx(float(loss), rel=1e-5)
    kit.assert_close(grads, pull_back(slope)[0])


@pytest.mark.parametrize("k", [3, 12])
def test_top_k_is_the_divergence_with_all_other_tokens_as_one(k):
    student, teacher = 3 * np.random.default_rng(0).standard_normal((2, 5, 12), np.float32)
    top = soft_targets.top_k(jax.nn.log_softmax(teacher / 2), k)

    def divergence(student):
        q = jax.nn.softmax(student / 2)
        is_top = (np.arange(12) == np.asarray(top.ids)[..., None]).any(1)
        p = jax.nn.softmax(teacher / 2)
        of_top = jax.numpy.where(is_top, p * jax.numpy.log(p / q), 0).sum()
        p_rest, q_rest = ((each * ~is_top).sum(-1) for each in (p, q))
        return of_top + (p_rest * jax.numpy.log(p_rest / q_rest)).sum() if k < 12 else of_top

    soft = soft_targets.SoftTargets(1.0, 2.0)
    kl, excess = soft.compare(student, np.arange(12), 12, soft_targets.Taught(top), lambda _, x: x)
    assert kl.sum() == pytest.approx(float(divergence(student)), rel=1e-5)
    np.testing.assert_allclose(excess / 2, jax.grad(divergence)(student), atol=1e-6)


def test_no_array_has_all_tokens_by_the_vocabulary(keys):
    job = kit.job(**keys)
    with mock.patch.dict(cross_entropy.CHUNK_LOGITS, cpu=264 * 4):
        text = job.lower().as_text()
    sizes = set(re.findall(r"tensor<([\dx]+)x264xf32>", text))
    assert "4" in sizes and sizes <= {"1", "4", "16", "32"}  # A chunk, and the two heads.


@pytest.mark.slow
def test_a_student_resumes_bit_for_bit_without_a_copy_and_refuses_another_teacher(
    run, keys, unbroken, tmp_path, capsys
):
    teacher = unbroken.copy(tmp_path / "teacher")
    keys |= {"distill_teacher_path": str(teacher.path), "phases": [{"start_step": 4, "distill_alpha": 0}]}
    keys |= {"eval_interval": 6, "grain_eval_files": str(run.corpus), "eval_steps": 1}
    run.train(**keys)
    loss, hard, kl = (dict(run.metric(f"learning/{name}")) for name in ("loss", "hard_loss", "distill_kl"))
    assert loss[3] == pytest.approx(0.3 * hard[3] + 0.7 * 4 * kl[3]) and loss[4] == hard[4] and 4 not in kl
    assert not [name for name in mishaps.arrays(run.checkpoint(5)) if "teacher" in name]
    with kit.on_devices(1):
        alone = api.evaluate(run.path, grain_eval_files=str(run.corpus), eval_steps=1, per_device_batch_size=8)
    assert alone["eval/avg_loss"] == pytest.approx(run.metric("eval/avg_loss")[0][1], rel=1e-5)

    moved = keys | {"distill_teacher_path": str(unbroken.checkpoint(5))}
    assert run.copy(tmp_path / "resumed", without=[4, 5]).train(**moved).metric() == run.metric()
    output = capsys.readouterr().out
    assert "started anew" not in output and f"teacher: loaded from {teacher.path}" in output
    shutil.rmtree(teacher.checkpoint(5))
    run.copy(tmp_path / "other", without=[4, 5]).train(2, **keys)
    assert "distill_teacher_path: the content of" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "own"),
    [(1, {}), pytest.param(4, MESH | {"per_device_batch_size": 1, "token_cache": False}, marks=pytest.mark.exhaustive)],
)
def test_stored_logits_of_the_whole_vocabulary_equal_the_live_teacher(
    run, keys, unbroken, tmp_path, capsys, monkeypatch, devices, own
):
    teacher = unbroken.copy(tmp_path / "teacher")
    keys |= own | {"distill_teacher_path": str(teacher.path), "token_cache_dir": str(tmp_path / "cache")}
    live = mishaps.Run(tmp_path / "live", run.corpus).train(devices=devices, **keys)
    keys["distill_top_k"] = 264
    monkeypatch.setattr(teaching, "CHUNK_LOGITS", {"cpu": 264 * 32})
    run.train(devices=devices, **keys)
    for name in ("learning/loss", "learning/distill_kl", "learning/raw_grad_norm"):
        np.testing.assert_allclose(run.metric(name), live.metric(name), rtol=1e-5)

    # Damage is found, and mended by the next start.
    resumed = run.copy(tmp_path / "resumed", without=[4, 5])
    [part] = tmp_path.glob("cache/teacher_logits/*/*/*.bin")
    part.write_bytes(bytes(part.stat().st_size))
    resumed.train(1, devices, **keys)
    assert "are damaged" in capsys.readouterr().err
    assert resumed.train(devices=devices, **keys).metric() == run.metric()

    # Another student needs no teacher.
    mishaps.Run(tmp_path / "second", run.corpus).train(devices=devices, **keys)
    shutil.rmtree(teacher.path)
    third = mishaps.Run(tmp_path / "third", run.corpus).train(devices=devices, **keys)
    assert third.metric() == run.metric() and "teacher: all logits are stored" in capsys.readouterr().out
    with kit.on_devices(devices):
        result = api.replay(base_output_directory=str(third.folder), run_name="run", replay_step=3)
    assert result["loss"] == result["logged_loss"]


def test_a_teacher_that_does_not_fit_is_refused(run, keys, capsys):
    run.train(2, **keys | {"tokenizer_type": "auto", "tokenizer_path": "assets/tokenizer.demo", "vocab_size": 32000})
    assert "has another tokenizer" in capsys.readouterr().err
    for own, cause in [
        ({"distill_teacher_path": str(run.folder)}, "is neither a run"),
        ({"distill_top_k": 265}, "more than vocab_size"),
        ({"distill_teacher_path": ""}, "without distill_teacher_path"),
    ]:
        with pytest.raises(Refusal, match=cause):
            kit.job(**keys | own)


def test_the_teacher_is_sharded_in_the_compute_type_and_has_no_optimizer_state(keys):
    state = kit.job(4, dtype="bfloat16", **keys).train_step.abstract_state
    weights = pytrees.flat(state.buffers["objective"]["teachers"][UNSAVED_TEACHER])
    assert {str(weight.dtype) for weight in weights.values()} == {"bfloat16"}
    assert weights["decoder/logits_dense/kernel"].sharding.shard_shape((32, 264)) == (8, 264)
    assert (32, 264) not in {leaf.shape for leaf in jax.tree.leaves(state.opt_state)}


@pytest.mark.peer
@pytest.mark.exhaustive
def test_smollm2_teaches_conversations_by_its_hub_name(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    record = {"prompt": "What is the capital of France?", "completion": "It is Paris."}
    (tmp_path / "chat.jsonl").write_text(json.dumps(record))
    keys = {key: value for key, value in kit.TINY.items() if key != "vocab_size"} | {
        "base_output_directory": str(tmp_path)
    }
    keys |= {"grain_train_files": str(tmp_path / "chat.jsonl"), "use_sft": True, "max_target_length": 64, "steps": 1}
    keys |= {"distill_teacher_path": name, "distill_top_k": 4, "per_device_batch_size": 1}
    with kit.on_devices(1):
        api.train(run_name="stored", **keys)
        batch = next(open_data(config_for_training(Request(overrides=keys))).train.batches(HostShard.whole(1))).batch

    [folder] = tmp_path.glob("token_cache/teacher_logits/v1-*")
    stored = TeacherLogits(folder, 64, 4, 49152).read(key_of(batch.inputs[0], batch.positions[0], batch.segment_ids[0]))
    length = np.count_nonzero(batch.segment_ids)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            torch.tensor(batch.inputs[:, :length]).long()
        ).logits
    expected = logits[0].log_softmax(-1).topk(4)
    np.testing.assert_allclose(stored.log_probs[:length], expected.values, atol=1e-3)
    assert stored.ids[:length, 0].tolist() == expected.indices[:, 0].tolist()
