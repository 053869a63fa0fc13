import json
import os
import subprocess
import sys

import pytest

from tests.interop import saved_by_transformers

OLDER = ("transformers==4.57.6", "tokenizers==0.22.2", "huggingface-hub==0.36.2")


@pytest.fixture(scope="session")
def in_4_57(tmp_path_factory):
    """A function that calls those of `saved_by_transformers` under version 4.57, with this environment's PyTorch."""
    folder = tmp_path_factory.mktemp("transformers-4.57")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", folder]
    subprocess.run([*install, *OLDER], check=True)

    def call(calls):
        answer = folder / "answer.json"
        command = [sys.executable, saved_by_transformers.__file__, answer]
        variables = os.environ | {"PYTHONPATH": str(folder)}
        subprocess.run(command, input=json.dumps(calls, default=str), text=True, env=variables, check=True)
        content = json.loads(answer.read_text())
        assert content["version"].startswith("4.57.")
        return content["results"]

    return call
