"""The presets of the recurrent mixers lower at their full size, which needs no TPU compiler."""

import pytest

from MaxText.pyconfig import Request, load
from tests.planning.lowering import check_lowering


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", ["nemotron-h-8b", "kimi-linear-48b-a3b"])
def test_a_recurrent_preset_lowers_with_the_tpus_kernels(preset):
    keys = {"compile_topology": "v5p-128", "per_device_batch_size": 1, "max_target_length": 8192}
    check_lowering(load(Request(overrides=keys | {"model_name": preset})))
