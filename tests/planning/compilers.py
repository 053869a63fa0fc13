"""Marks for tests that run an accelerator's compiler without the accelerator."""

import pytest

from MaxText.parallel.topology import Topology

# Over `kit.TINY`, the least that the accelerators' kernels take.
SMALL = {
    "base_emb_dim": 256,
    "head_dim": 128,
    "base_mlp_dim": 256,
    "vocab_size": 512,
    "max_target_length": 256,
    "dtype": "bfloat16",
}


def _unless_installed(topology):
    return pytest.mark.skipif(bool(topology.missing_compiler), reason=f"needs {topology.missing_compiler}")


needs_tpu_compiler = [_unless_installed(Topology("v5e", 4))]
needs_gpu_compiler = [pytest.mark.gpu_compiler, _unless_installed(Topology("h100", 8))]


def marked(marks):
    """Applies several marks, and `slow`, to a test."""

    def decorate(test):
        for mark in (*marks, pytest.mark.slow):
            test = mark(test)
        return test

    return decorate
