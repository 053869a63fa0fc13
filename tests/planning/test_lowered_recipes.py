"""Every TPU recipe lowers at its full size, which needs no TPU compiler."""

import pytest

from MaxText.pyconfig import Request, load
from tests import kit
from tests.planning.lowering import check_lowering

RECIPES = sorted(path.stem for path in (kit.ROOT / "configs" / "recipes").glob("*.yml") if "h100" not in path.stem)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_lowers_with_the_tpus_kernels(recipe):
    check_lowering(load(Request(f"recipes/{recipe}")))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "keys",
    [
        {"model_name": "deepseek3.2-671b", "ici_expert_parallelism": 4, "opt_type": "muon", "use_qk_clip": True},
        {"model_name": "gemma4-e2b", "compile_topology": "v6e-8"},
    ],
    ids=lambda keys: keys["model_name"],
)
def test_a_preset_whose_layers_choose_or_share_keys_lowers(keys):
    size = {"compile_topology": "tpu7x-512", "per_device_batch_size": 1, "max_target_length": 8192}
    check_lowering(load(Request(overrides=size | keys)))
