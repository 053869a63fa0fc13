"""Which changes a resume accepts, and which stored states it takes."""

import shutil

import numpy as np
import pytest

from tests import kit, mishaps


def test_mesh_remat_and_logging_may_change(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path, without=[4, 5]).train(devices=2, remat_policy="full", log_period=1)
    assert "remat_policy: auto -> full" in capsys.readouterr().out
    np.testing.assert_allclose(run.metric(), unbroken.metric(), rtol=1e-5)


def test_data_is_known_by_its_content(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path, without=[4, 5])
    moved = shutil.copy(unbroken.corpus, tmp_path)
    assert run.train(grain_train_files=moved).metric() == unbroken.metric()
    kit.write_corpus(moved, seed=1)
    run.train(2, grain_train_files=moved)
    assert "grain_train_files: the content of" in capsys.readouterr().err


def test_a_mixtures_files_may_move_but_its_weights_may_not_change(run, capsys):
    def mixture(files, weight):
        sources = [{"name": "a", "files": str(files), "weight": 1}, {"name": "b", "files": __file__, "weight": weight}]
        return {"data_mixture": sources, "grain_train_files": "", "checkpoint_period": 100}

    run.train(**mixture(run.corpus, 1)).train(**mixture(shutil.copy(run.corpus, run.folder), 1))
    run.train(2, **mixture(run.corpus, 2))
    assert "data_mixture: a=1.0, b=1.0 -> a=1.0, b=2.0" in capsys.readouterr().err


def test_an_allowed_change_of_data_starts_the_data_afresh(tmp_path, unbroken, capsys):
    keys = {"data_shuffle_seed": 1, "allow_resume_changes": ["data_shuffle_seed"]}
    run = unbroken.copy(tmp_path, without=[4, 5]).train(**keys)
    assert "has other files, tokens or shuffling than before, so it starts at its beginning" in capsys.readouterr().out
    run.train(run_name="fresh", load_full_state_path=str(run.checkpoint(2)), **keys)
    assert run.metric()[3:] == kit.metric(tmp_path / "fresh") != unbroken.metric()[3:]


def test_an_allowed_change_of_batch_goes_on(tmp_path, unbroken):
    run = unbroken.copy(tmp_path)
    run.train(steps=7, per_device_batch_size=4, allow_resume_changes=["per_device_batch_size"])
    assert run.metric("learning/total_weights")[-2:] == [(5, 128), (6, 64)]


def cosine(step, steps):
    warmup = steps // 10
    return 0.01 * (0.1 + 0.9 * (1 + np.cos(np.pi * (step - warmup) / (steps - warmup))) / 2)


@pytest.mark.slow
def test_with_more_steps_the_rate_eases_onto_the_new_schedule_and_resumes_on_it(tmp_path, unbroken):
    run = unbroken.copy(tmp_path).train(steps=20)
    rates = [rate for _, rate in run.metric("learning/current_learning_rate")]
    last = cosine(5, steps=6)
    eased = [cosine(step, 20) * (1 + (last / cosine(5, 20) - 1) * max(11 - step, 0) / 6) for step in range(5, 20)]
    np.testing.assert_allclose(rates[5:], eased, rtol=1e-5)
    assert cosine(6, 20) > 5 * last and rates[6] < 2 * last

    resumed = run.copy(tmp_path / "resumed", without=[step for step in run.saved() if step > 8]).train(steps=20)
    assert resumed.metric() == run.metric()
    resumed.train(steps=20)  # It is finished, and the ramp is no other setting.
    run.train(run_name="branch", load_full_state_path=str(unbroken.path), steps=20)
    assert kit.metric(tmp_path / "branch") == run.metric()[6:]


@pytest.mark.slow
def test_steps_that_would_have_no_learning_rate_are_refused(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path).train(2, steps=9, learning_rate_schedule_steps=6)
    branch = {"run_name": "branch", "load_full_state_path": str(run.path)}
    run.train(2, steps=9, learning_rate_schedule_steps=6, **branch)
    assert capsys.readouterr().err.count("the learning rate is 0 after learning_rate_schedule_steps=6") == 2
    run.train(2, **branch)
    assert "has 6 steps, and steps=6 counts those too" in capsys.readouterr().err
    assert run.metric() == unbroken.metric()


@pytest.mark.parametrize("key", ["load_full_state_path", "load_parameters_path"])
@pytest.mark.slow
def test_weights_that_a_resume_would_not_load_are_refused(tmp_path, unbroken, capsys, key):
    run = unbroken.copy(tmp_path, without=[5]).train(2, **{key: str(unbroken.checkpoint(2))})
    assert f"{key}={unbroken.checkpoint(2)} would not be loaded" in capsys.readouterr().err

    run.train(run_name="new", **{key: str(unbroken.checkpoint(2))})
    run.train(run_name="new", **{key: f"{unbroken.checkpoint(2)}/items/"}).train(run_name="new")
    run.train(2, run_name="new", **{key: str(unbroken.checkpoint(4))})
    run.train(run_name="new", allow_resume_changes=[key], **{key: str(unbroken.checkpoint(4))})


def test_a_restart_that_leaves_out_the_learning_rate_and_the_steps_keeps_them(tmp_path, unbroken):
    run = unbroken.copy(tmp_path, without=[4, 5])
    keys = {key: value for key, value in run.keys().items() if key not in ("learning_rate", "steps")}
    with kit.on_devices(1), mishaps.sharing_programs():
        kit.api.train(**keys, callbacks=[lambda event: event.step > 5 and event.stop()])
    assert run.metric() == unbroken.metric()


def test_a_finished_run_gives_its_last_loss_and_is_no_result_of_another_seed(tmp_path, unbroken):
    run = unbroken.copy(tmp_path)
    assert run.through_api().loss == unbroken.metric()[-1][1]
    with pytest.raises(kit.api.Refusal, match="is finished, and was trained with init_weights_seed=0"):
        run.through_api(init_weights_seed=1)


def test_maxtexts_own_state_goes_on(tmp_path, reference_data):
    items = reference_data / "data" / "maxtext_checkpoint" / "199" / "items"
    shape = {"base_emb_dim": 64, "base_mlp_dim": 128, "head_dim": 16, "vocab_size": 512}
    kit.train(tmp_path, load_full_state_path=str(items), steps=201, learning_rate=0, adam_b2=0.5, **shape)
    before = mishaps.arrays(items.parent)
    after = mishaps.arrays(tmp_path / "run" / "checkpoints" / "200")
    table = "params/token_embedder/embedding"
    [moment], [count] = ([name for name in after if name.endswith(end)] for end in (f"nu/{table}", "count"))
    assert (after["step"], after[count]) == (201, 201)
    assert np.array_equal(after[f"params/{table}"], before[f"params/{table}"])
    unseen = after[moment] == 0.5 * before[f"opt_state/0/nu/{table}"]  # Rows without a gradient only decay.
    assert (unseen & (after[moment] > 0)).any()


@pytest.mark.smoke
def test_a_run_of_format_1_resumes(tmp_path, capsys, monkeypatch):
    """Never write this fixture anew: it stands for the runs that users have kept."""
    shutil.copytree(kit.ROOT / "tests" / "store" / "format_1", tmp_path / "anywhere")
    monkeypatch.chdir(tmp_path)
    run = mishaps.Run(tmp_path / "anywhere", tmp_path / "anywhere" / "corpus.txt")
    expected = run.metric()
    with kit.on_devices(1):
        keys = {"base_output_directory": str(run.folder), "grain_train_files": str(run.corpus)}
        kit.api.train(run.path / "config.yml", jax_cache_dir=kit.JAX_CACHE, **keys)
    output, errors = capsys.readouterr()
    assert "resuming at step 4" in output and "afresh" not in output and not errors
    assert len(expected) == 8
    np.testing.assert_allclose(run.metric(), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_loss_scale_and_an_optimizer_in_host_memory_resume_exactly(run):
    keys = {"dtype": "float16", "optimizer_memory_host_offload": True}
    resumed = run.train(**keys).copy(run.folder / "resumed", without=[4, 5]).train(**keys)
    assert resumed.metric() == run.metric()
    kit.assert_close(mishaps.arrays(resumed.checkpoint(5)), mishaps.arrays(run.checkpoint(5)), 0)


@pytest.mark.slow
def test_an_allowed_change_of_optimizer_starts_it_afresh(tmp_path, unbroken, capsys):
    run = unbroken.copy(tmp_path, without=[4, 5]).train(2, opt_type="adam_pax")
    run.train(opt_type="adam_pax", allow_resume_changes=["opt_type"])
    assert "started anew: opt_state" in capsys.readouterr().out
    assert run.metric()[3] == pytest.approx(unbroken.metric()[3]) and run.metric()[4] != unbroken.metric()[4]
