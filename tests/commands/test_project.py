"""docs/project.md as it is typed, with a smaller model."""

import json
import re
import shlex

import pytest

from tests import kit

SMALLER = {"base_emb_dim": 16, "head_dim": 4, "base_mlp_dim": 16, "base_num_decoder_layers": 1}


@pytest.mark.exhaustive
def test_the_page_runs_from_its_first_command_to_its_last(tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (kit.ROOT / "docs" / "project.md").read_text(), re.DOTALL)
    outputs = {}
    for line in "".join(blocks).replace("\\\n", "").splitlines():
        _, name, *arguments = shlex.split(line)
        keys = SMALLER | {"dtype": "float32", "jax_cache_dir": kit.JAX_CACHE}
        outputs.setdefault(name, kit.finish(kit.start(name, *arguments, *kit.arguments(keys), cwd=tmp_path)))

    assert "mail" in outputs["inspect_data"] and "the phase from step 400 needs" in outputs["train_compile"]
    project, short = tmp_path / "runs" / "project", tmp_path / "runs" / "short"
    assert kit.metric(project)[-1][1] < kit.metric(project)[0][1] - 1
    rates = dict(kit.metric(short, "learning/current_learning_rate"))
    assert list(rates) == list(range(300, 350)) and rates[300] == pytest.approx(3e-3) and rates[349] < 4e-4
    scores = json.loads((tmp_path / "ema.json").read_text())
    assert scores["eval/json/loss"] == pytest.approx(kit.metric(project, "eval/ema/json/loss")[-1][1], rel=1e-5)
    assert json.loads((tmp_path / "mean.json").read_text()) == pytest.approx(scores, rel=0.05)
    fields = json.loads((tmp_path / "project-hf" / "config.json").read_text())
    assert fields["max_position_embeddings"] == 256 and "40000" in json.dumps(fields)
    assert "wsd_decay_steps" in (project / "report.html").read_text().split("<h2>Curves")[0]
