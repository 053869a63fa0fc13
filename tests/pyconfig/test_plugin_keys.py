"""Keys that plug-ins register."""

import pytest
import yaml

from MaxText.errors import Refusal
from MaxText.pyconfig import Request, load, plugin_keys, register_key, requested_plugins
from tests import kit


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(plugin_keys, "REGISTERED", {})


@pytest.mark.parametrize(
    ("default", "text", "value", "wrong"),
    [
        (False, "True", True, "perhaps"),
        (3, "8", 8, "0.5"),
        (0.5, "1e-3", 0.001, "nan"),
        ((1, 2), "3,4", [3, 4], "[a]"),
        ([], "[a, 2]", ["a", 2], "[a"),
        ({}, "{a: 1}", {"a": 1}, "3"),
    ],
)
def test_the_type_follows_the_default(default, text, value, wrong):
    request = Request.parse([f"mine={text}"])  # The command line is parsed before any plug-in is imported.
    register_key("mine", default, "A key of mine.")
    assert repr(load(request).plugin_keys) == repr({"mine": value})
    assert load(Request()).changed() == {}
    with pytest.raises(Refusal, match="mine"):
        load(Request.parse([f"mine={wrong}"]))


def test_a_plugin_key_is_a_key_like_any_other():
    register_key("distill_beta", 0.5, "MaxText has this key too, and it is not built.")
    register_key("distill_beta", 0.5, "A second import does no harm.")
    config = load(Request(overrides={"distill_beta": 0.25}))
    assert config.changed() == {"distill_beta": 0.25}
    assert config.given == {"distill_beta"}
    assert config.hints() == []
    assert config.replace(steps=1).flat()["distill_beta"] == 0.25
    assert config.replace(distill_beta=1).plugin_keys == {"distill_beta": 1.0}
    with pytest.raises(Refusal, match="Did you mean distill_beta"):
        load(Request(overrides={"distil_beta": 0.25}))


@pytest.mark.parametrize(
    ("name", "default", "message"),
    [
        ("steps", 1, "maxloom's own"),
        ("enable_wandb", False, "maxloom's own"),
        ("My Key", 1, "lowercase"),
        ("taken", 2, "Two plug-ins"),
        ("mine", None, "Make it a bool"),
        ("mine", object(), "Make it a bool"),
    ],
)
def test_a_bad_registration_is_refused(name, default, message):
    register_key("taken", 1, "")
    with pytest.raises(Refusal, match=message):
        register_key(name, default, "")


def test_plugins_are_read_before_names_are_checked(tmp_path):
    (tmp_path / "mine.py").touch()
    (tmp_path / "a.yml").write_text("plugins: [mine.py, some.module]\nnot_yet_registered: 1\n")
    assert requested_plugins(Request(str(tmp_path / "a.yml"))) == [str(tmp_path / "mine.py"), "some.module"]
    assert requested_plugins(Request.parse([str(tmp_path / "a.yml"), "plugins=other"])) == ["other"]
    assert requested_plugins(Request()) == []


def test_a_plugin_key_is_saved_and_guarded(tmp_path):
    register_key("strength", 1.0, "")
    kit.train(tmp_path, strength=2.0)
    assert yaml.safe_load((tmp_path / "run" / "config.yml").read_text())["strength"] == 2.0
    with pytest.raises(Refusal, match="strength: 2.0 -> 3.0"):
        kit.train(tmp_path, strength=3.0)
    kit.train(tmp_path, strength=3.0, allow_resume_changes=["strength"])
    plugin_keys.REGISTERED.clear()
    with pytest.raises(Refusal, match="saved with strength, which no plug-in registers"):
        kit.train(tmp_path)
