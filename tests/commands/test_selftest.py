import re

import pytest

from MaxText import cli
from MaxText.commands import selftest
from MaxText.kernels.attention import blockwise
from MaxText.kernels.grouped_matmul.loop import Loop
from MaxText.pyconfig import Request, load
from MaxText.pyconfig.sections.cluster import AXES
from tests import kit

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_every_kernel_and_mesh_axis_is_checked_and_the_keys_can_be_used():
    output = kit.finish(kit.start("selftest", f"jax_cache_dir={kit.JAX_CACHE}", devices=2))
    passed = re.findall(r"^ok +(.*?) +error", output, re.MULTILINE)
    assert {f"mesh axis {axis}" for axis in AXES if axis != "data"} < set(passed)
    assert {"matmul", "fused loss", "attention, blockwise", "grouped matmul, batched", "model, experts"} < set(passed)
    assert "TFLOP/s" in output
    advised = load(Request.parse(output.splitlines()[-1].split()))
    assert advised.changed().keys() == {"attention", "grouped_matmul"}


def test_wrong_kernels_are_named_and_not_advised(monkeypatch, capsys):
    attend = blockwise.attend
    weight_grad = Loop.weight_grad
    monkeypatch.setattr(blockwise, "attend", lambda q, k, v, _, *rest, **more: attend(q, k, v, None, *rest, **more))
    monkeypatch.setattr(Loop, "weight_grad", lambda *operands: weight_grad(*operands).at[2].set(0) * 0.9)
    monkeypatch.setattr(selftest, "mesh_checks", lambda config, devices: [])
    with kit.on_devices(1):
        assert cli.main(["selftest", f"jax_cache_dir={kit.JAX_CACHE}"]) == 1
    captured = capsys.readouterr()
    assert "Do not train with them: attention, blockwise; grouped matmul, loop." in captured.err
    assert captured.out.splitlines()[-1] == "grouped_matmul=batched"


def test_what_the_time_did_not_allow_is_named(monkeypatch, capsys):
    monkeypatch.setattr(selftest, "_SECONDS", -1)
    assert cli.main(["selftest", f"jax_cache_dir={kit.JAX_CACHE}"]) == 0
    assert "the time ran out before these were checked: matmul;" in capsys.readouterr().err
