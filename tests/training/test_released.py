"""Version 0.1.0 wrote all of `released/`: three curves of ten steps, and the same runs stopped by SIGTERM after four.

Never write those files anew. They stand for the results and the runs that users have kept.
"""

import json
import shutil

import numpy as np
import pytest
import yaml

from MaxText import pyconfig
from MaxText.data.build.spec import DataSpec
from MaxText.run.config import config_for_training
from tests import kit

RELEASED = kit.ROOT / "tests" / "training" / "released"
CURVES = json.loads((RELEASED / "curves.json").read_text())
RUNS = [
    pytest.param("dense", marks=pytest.mark.smoke),  # With accumulation, dropout and the spike guard.
    pytest.param("moe", marks=pytest.mark.slow),  # DeepSeek's block, with MLA, a routing bias and Muon.
    pytest.param("dpo", marks=pytest.mark.slow),
]
TOLERANCE = 1e-4  # Another CPU or JAX rounds otherwise, which moves these float32 curves by about 1e-6.


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the released files, and the working folder, since their configs name the data by relative paths."""
    shutil.copytree(RELEASED, tmp_path / "released")
    monkeypatch.chdir(tmp_path / "released")
    return tmp_path / "released"


def assert_follows_curves(name, output_directory, **keys):
    with kit.on_devices(1):
        result = kit.api.train(
            f"{name}/config.yml", base_output_directory=output_directory, jax_cache_dir=kit.JAX_CACHE, **keys
        )
    for metric, curve in CURVES[name].items():
        np.testing.assert_allclose(kit.metric(result.folder, metric), curve, rtol=TOLERANCE, err_msg=metric)


@pytest.mark.parametrize("name", RUNS)
def test_a_new_run_gives_the_released_curves(folder, capsys, monkeypatch, name):
    keys = {}
    if name == "dpo":  # Its curves are those of the order that only a stored run has now.
        monkeypatch.setattr(DataSpec, "checkpoint", {"keys": {"use_dpo": True}, "identity": {}})
        keys = {"data_rules": 1}
    assert_follows_curves(name, folder / "new", **keys)
    assert "resuming" not in capsys.readouterr().out


@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_resumes_onto_its_curves(folder, capsys, name):
    assert_follows_curves(name, folder)
    output, errors = capsys.readouterr()
    assert "resuming at step 4" in output
    assert "afresh" not in output and "anew" not in output and not errors


@pytest.mark.slow
def test_a_branch_that_would_repeat_its_data_is_refused(folder):
    keys = {"run_name": "branch", "load_full_state_path": "dense", "max_target_length": 8}
    with kit.on_devices(1), pytest.raises(kit.api.Refusal, match="(?s)since max_target_length changed.*restart_data"):
        kit.api.train("dense/config.yml", base_output_directory=folder, jax_cache_dir=kit.JAX_CACHE, **keys)


@pytest.mark.slow
def test_a_released_run_that_is_finished_gives_its_last_loss(folder):
    keys = {"steps": 4, "base_output_directory": folder, "jax_cache_dir": kit.JAX_CACHE}
    with kit.on_devices(1):
        assert kit.api.train("dense/config.yml", **keys).loss == kit.metric(folder / "dense")[3][1]


def test_a_stored_run_keeps_a_default_that_has_changed_unless_the_user_sets_it(folder):
    (folder / "mine.yml").write_text("max_target_length: 48")
    stored = yaml.safe_load((folder / "dense" / "config.yml").read_text())

    def resumed(config, **keys):
        keys = {"run_name": "dense", "base_output_directory": "."} | keys
        return config_for_training(pyconfig.Request(config, keys), has_demo=False)

    assert "data_rules" not in stored and resumed("base.yml").data.data_rules == 1
    assert resumed("base.yml", run_name="new").data.data_rules == 2
    for packaged in ("base.yml", "demo.yml", "sft.yml"):
        assert resumed(packaged).batch.max_target_length == stored["max_target_length"]
    assert resumed("mine.yml").batch.max_target_length == 48
    assert resumed("base.yml", max_target_length=40).batch.max_target_length == 40
