"""docs/text-to-chat.md, exactly as it is typed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import kit, xla_flags


@pytest.mark.slow
def test_the_page_ends_with_a_model_that_answers(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (kit.ROOT / "docs" / "text-to-chat.md").read_text(), re.DOTALL))
    (tmp_path / "configs").symlink_to(kit.ROOT / "configs")
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(kit.ROOT)}
    variables |= {"XLA_FLAGS": xla_flags.for_cpu(1), "M_JAX_CACHE_DIR": kit.JAX_CACHE}
    shell = subprocess.Popen(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=os.environ | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    output = kit.finish(shell)
    assert re.search(r"loss +' ?A frame for weaving.<\|im_end\|>'", output)
    assert output.splitlines()[-1] == "The threads held taut."
    assert json.loads((tmp_path / "runs" / "scores.json").read_text())["eval/avg_loss"] < 0.1
    fields = json.loads((tmp_path / "runs" / "tuned-hf" / "config.json").read_text())
    assert (fields["vocab_size"], fields["eos_token_id"][-1]) == (1026, 1025)
