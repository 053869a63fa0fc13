"""The examples, run as a user would run them: outside the checkout, against the installed wheel."""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests import kit, mishaps, xla_flags

EXAMPLES = sorted((kit.ROOT / "examples").glob("*.py"))
NAMES = [path.stem for path in EXAMPLES]

# One process runs several scripts, since importing JAX takes longer than a tiny run.
RUN_SCRIPTS = """
import json, os, runpy, sys
import MaxText
assert MaxText.__file__.startswith(os.environ["PYTHONPATH"]), MaxText.__file__
for command in json.loads(sys.argv[1]):
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")
"""


@pytest.mark.parametrize("path", EXAMPLES, ids=NAMES)
def test_an_example_is_short_uses_only_the_api_and_is_explained(path):
    source = path.read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in map(ast.unparse, imports) if "MaxText" in line] == ["from MaxText import api"]
    assert len(source.splitlines()) < 80
    assert f"examples/{path.name}" in (kit.ROOT / "docs" / "guides" / "extending.md").read_text()


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """A folder with each example's run in `whole`, `resumed` and `sharded`."""
    folder = tmp_path_factory.mktemp("examples")
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, kit.ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    shutil.copytree(kit.ROOT / "examples", folder / "examples")
    kit.write_corpus(folder / "corpus.jsonl")

    def run_all(output, devices):
        keys = kit.TINY | {"tokenizer_type": "bytes", "checkpoint_period": 3, "base_output_directory": "runs"}
        keys |= {"per_device_batch_size": kit.ROWS / devices}
        commands = []
        for name in NAMES:
            own = (
                {"run_name": name}
                if name == "grain_dataset"
                else {"run_name": name, "grain_train_files": "corpus.jsonl"}
            )
            if name == "early_stopping":  # So low a rate gains nothing, so the third evaluation is the last.
                own |= {"grain_eval_files": "corpus.jsonl", "eval_interval": 2, "steps": 8, "learning_rate": 1e-4}
            commands.append([f"examples/{name}.py", *kit.arguments(keys | own)])
        flags = xla_flags.for_cpu(devices)
        variables = os.environ | {"XLA_FLAGS": flags, "PYTHONPATH": str(folder / "site")}
        program = [sys.executable, "-c", RUN_SCRIPTS, json.dumps(commands)]
        result = subprocess.run(program, cwd=folder, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        (folder / "runs").rename(folder / output)
        return result.stdout

    run_all("whole", devices=1)
    shutil.copytree(folder / "whole", folder / "runs")
    for name in NAMES:
        shutil.rmtree(folder / "runs" / name / "checkpoints" / "5")
    assert run_all("resumed", devices=1).count("resuming at step 4") == len(NAMES)
    run_all("sharded", devices=8)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_example_resumes_bit_for_bit(outputs, name):
    whole = kit.metric(outputs / "whole" / name)
    resumed = kit.metric(outputs / "resumed" / name)
    assert len(whole) == 6
    assert resumed[:6] == whole
    if name == "early_stopping":  # Its patience starts afresh, so it runs on.
        assert len(resumed) == 8
        return
    last = [mishaps.arrays(outputs / output / name / "checkpoints" / "5") for output in ("resumed", "whole")]
    kit.assert_close(*last, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_an_example_gives_the_single_devices_loss_on_eight(outputs, name):
    np.testing.assert_allclose(kit.metric(outputs / "sharded" / name), kit.metric(outputs / "whole" / name), rtol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", EXAMPLES, ids=NAMES)
def test_the_commands_in_an_examples_docstring_run_one_after_the_other(path, tmp_path):
    shutil.copytree(kit.ROOT / "examples", tmp_path / "examples")
    commands = re.findall(r"^(?:python|maxloom) .*", path.read_text(), re.MULTILINE)
    assert len(commands) >= 2
    variables = os.environ | {"XLA_FLAGS": xla_flags.for_cpu(1)}
    for command in commands:
        program, *words = shlex.split(re.sub(r" steps=\d+", "", command))
        module = ["-m", "MaxText"] if program == "maxloom" else []
        brief = [] if words[0] == "decode" else ["steps=2"]
        line = [sys.executable, *module, *words, *brief]
        result = subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
