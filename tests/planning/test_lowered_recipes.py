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
