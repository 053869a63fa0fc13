"""Every pair of features lowers for a TPU, which needs no TPU compiler."""

import pytest

from MaxText.pyconfig import Request, load
from tests.planning import matrix
from tests.planning.lowering import check_lowering

CASES = matrix.cases("tpu")


def marks(case):
    """CI installs qwix only beside the GPU compiler."""
    return [pytest.mark.slow, *([pytest.mark.gpu_compiler] if case["quantization"] in ("int8", "fp8") else [])]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=marks(case), id=f"{n:02}-{matrix.name_of(case)}") for n, case in enumerate(CASES)]
)
def test_a_case_lowers_with_the_tpus_kernels(case):
    if case["quantization"] in ("int8", "fp8"):
        pytest.importorskip("qwix")
    check_lowering(load(Request(overrides=matrix.keys_of(case))))
