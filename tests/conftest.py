"""Eight CPU devices, quick compilation, and no cloud look-ups. Set before JAX is imported."""

import gc
import os
from pathlib import Path

import pytest

from tests import xla_flags

os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    os.environ["XLA_FLAGS"] = xla_flags.for_cpu(devices=8)
else:
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
os.environ |= {
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_ROOT": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
}
pytest.register_assert_rewrite("tests.kit")


def pytest_configure():
    import jax

    from tests.kit import JAX_CACHE

    jax.config.update("jax_compilation_cache_dir", JAX_CACHE)
    gc.set_threshold(50_000, 20)  # Tracing makes many objects that stay, and each collection visits them again.


@pytest.fixture(scope="session")
def reference_data():
    """The folder with `reference/` and `data/`, which other projects wrote and which are not part of this one."""
    if not (folder := os.environ.get("REFERENCE_DATA")):
        pytest.skip("REFERENCE_DATA does not name the folder of outside test data")
    return Path(folder).resolve()
