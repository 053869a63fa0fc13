"""Every pair of features goes through the real compilers. CI takes the cases in turn; `-m exhaustive` takes all."""

import importlib.util

import jax
import numpy as np
import pytest

from MaxText import cli, pyconfig, pytrees
from MaxText.export.growth.weights import Growth
from MaxText.kernels.compiler import compile_program
from MaxText.model.build import build_model
from MaxText.planning import hlo, preview
from MaxText.planning.hlo import Program
from MaxText.planning.target import find_target
from tests import kit
from tests.planning import matrix
from tests.planning.compilers import needs_gpu_compiler, needs_tpu_compiler


def parameters():
    for compiler, needs in (("tpu", needs_tpu_compiler), ("gpu", needs_gpu_compiler)):
        for number, case in enumerate(matrix.cases(compiler)):
            marks = [*needs, pytest.mark.exhaustive(turns=32)]
            yield pytest.param(compiler, case, marks=marks, id=f"{compiler}{number:02}-{matrix.name_of(case)}")


@pytest.mark.parametrize("compiler", matrix.TARGETS)
def test_the_cases_hold_every_pair_and_depend_on_the_seed_alone(compiler):
    cases = matrix.cases(compiler)
    covered = {pair for case in cases for pair in matrix.pairs_in(case.items())}
    assert covered == matrix.all_pairs(compiler)
    assert frozenset({("accumulation", "on"), ("experts", "capacity")}) in covered
    assert cases == matrix.cases(compiler) != matrix.cases(compiler, seed=2)


@pytest.mark.parametrize(("compiler", "case"), list(parameters()))
def test_the_compiler_accepts(compiler, case, capfd, monkeypatch):
    if case["quantization"] in ("int8", "fp8") and not importlib.util.find_spec("qwix"):
        pytest.skip("needs the quantize extra")
    if "tokamax" in case.values():
        pytest.importorskip("tokamax")
    steps = []
    show = preview.show
    monkeypatch.setattr(preview, "show", lambda job, compiled: (steps.append(compiled), show(job, compiled)))
    keys = matrix.keys_of(case)

    exit_code = cli.main(["train_compile", *kit.arguments(keys)])

    output, errors = capfd.readouterr()
    assert exit_code == 0, errors
    assert output.splitlines()[-1].startswith("Peak memory: ")
    assert "auto falls back" not in errors
    has_loss = case["evaluation"] == "on" or (case["evaluation"], case["packing"]) == ("sets", "off")
    assert ("evaluation: compiles" in output) == has_loss
    assert ("scoring of sets and tasks: compiles" in output) == (case["evaluation"] == "sets")
    if compiler == "gpu" and case["experts"] != "loop":
        loops = hlo.data_dependent_loops(Program(steps[0].as_text()))
        assert all("exchange_rounds" in loop or "scored_chunks" in loop for loop in loops)
    if case["growth"] == "on":
        compile_growth(pyconfig.load(pyconfig.Request(overrides=keys)))
    if case["decoding"] == "on":
        if case["pipeline"] == "off":  # Every layer runs the same program.
            keys["base_num_decoder_layers"] = 1
        compile_decoding(pyconfig.load(pyconfig.Request(overrides=keys)))


def compile_decoding(config):
    """A prefill and a step of generation through the cache, by the code that `decode` runs."""
    devices = find_target(config).devices
    model = build_model(config, devices, packed=False)
    tokens = np.zeros((1, 129), np.int32)
    generate = jax.jit(lambda params: kit.cached_logits(model, params, tokens, prompt=128))
    compile_program(lambda: generate.trace(model.abstract_params()), devices[0])


def compile_growth(config):
    devices = find_target(config).devices
    small = build_model(config.replace(base_emb_dim=128, base_mlp_dim=256), devices)
    growth = Growth(small, build_model(config, devices))
    grow = jax.jit(lambda params: growth.weights(pytrees.flat(params).__getitem__, seed=0))
    compile_program(lambda: grow.trace(small.abstract_params()), devices[0])
