"""The manual: its tutorials run as typed and print what they show, its keys exist, and its links resolve."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from MaxText import pyconfig
from MaxText.pyconfig import aliases
from MaxText.pyconfig.config import is_key
from tests import kit

PAGES = [kit.ROOT / "README.md", kit.ROOT / "CHANGELOG.md", *sorted((kit.ROOT / "docs").rglob("*.md"))]
TUTORIALS = kit.ROOT / "docs" / "tutorials"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
END_OF_BLOCK = "-- end of the block --"
# The real one would install a second environment, and `./setup.sh pytest` is what runs this test.
SETUP = '#!/bin/bash\nif [[ $1 != pytest ]]; then exec "$@"; fi\n'


def each_page(test):
    return pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(kit.ROOT)))(test)


def follow(page, folder):
    """Types the page's `sh` and `python` blocks into one shell. A `text` block is output of the block before it."""
    for name in ("MaxText", "configs"):
        if not (folder / name).exists():
            (folder / name).symlink_to(kit.ROOT / name)
    (folder / "setup.sh").write_text(SETUP)
    (folder / "setup.sh").chmod(0o755)
    (folder / ".venv" / "bin").mkdir(parents=True, exist_ok=True)
    (folder / ".venv" / "bin" / "activate").touch()

    script = ""
    shown = []
    for language, text in FENCE.findall(page.read_text()):
        if language == "python":
            text = f"python - <<'PYTHON'\n{text}PYTHON\n"
        if language in ("sh", "python"):
            script += f"{text}echo '{END_OF_BLOCK}'\n"
            shown.append("")
        elif language == "text":
            shown[-1] += text
    variables = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": str(kit.ROOT)}
    variables |= {"XLA_FLAGS": "", "M_JAX_CACHE_DIR": kit.JAX_CACHE}
    shell = subprocess.Popen(
        ["bash", "-ec", script],
        cwd=folder,
        env=os.environ | variables,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    output = kit.finish(shell, seconds=1500)
    (folder / f"{page.stem}.log").write_text(output)

    for expected, printed in zip(shown, output.split(END_OF_BLOCK)[:-1], strict=True):
        for line in expected.splitlines():
            assert re.search(pattern_of(line), printed), f"{page.name} shows {line!r}, but this was printed:\n{printed}"
    return output


def pattern_of(line):
    """Returns a pattern for a line of output in which numbers and spacing may differ, and `...` stands for anything."""
    patterns = []
    for piece in re.split(r"(\.\.\.|\s+|\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)", line):
        if piece == "...":
            patterns.append(".*")
        elif piece.isspace():
            patterns.append(r"\s+")
        elif piece[:1].isdigit():
            patterns.append(r"[-+\d.,e]+")
        else:
            patterns.append(re.escape(piece))
    return "".join(patterns)


@pytest.mark.slow
def test_the_readme_and_the_first_tutorial(tmp_path):
    follow(kit.ROOT / "README.md", tmp_path)
    follow(TUTORIALS / "first-run.md", tmp_path)

    for run in ("demo", "mine"):
        losses = [loss for _, loss in kit.metric(tmp_path / "runs" / run)]
        assert losses[0] - losses[-1] > 3
    assert "<svg" in (tmp_path / "runs" / "demo" / "report.html").read_text()


@pytest.mark.exhaustive
def test_the_tutorial_of_a_whole_project(tmp_path):
    follow(TUTORIALS / "project.md", tmp_path)

    project = tmp_path / "runs" / "project"
    assert kit.metric(project)[-1][1] < kit.metric(project)[0][1] - 1
    rates = dict(kit.metric(tmp_path / "runs" / "short", "learning/current_learning_rate"))
    assert list(rates) == list(range(300, 350)) and rates[300] == pytest.approx(3e-3) and rates[349] < 4e-4
    scores = json.loads((tmp_path / "ema.json").read_text())
    assert scores["eval/json/loss"] == pytest.approx(kit.metric(project, "eval/ema/json/loss")[-1][1], rel=1e-5)
    assert json.loads((tmp_path / "mean.json").read_text()) == pytest.approx(scores, rel=0.05)
    fields = json.loads((tmp_path / "project-hf" / "config.json").read_text())
    assert fields["max_position_embeddings"] == 256 and "40000" in json.dumps(fields)
    assert "wsd_decay_steps" in (project / "report.html").read_text().split("<h2>Curves")[0]


@pytest.mark.exhaustive(turns=8)
def test_the_tutorial_from_raw_text_to_chat(tmp_path):
    output = follow(TUTORIALS / "text-to-chat.md", tmp_path)

    assert output.splitlines()[-2:] == ["The threads held taut.", END_OF_BLOCK]
    assert json.loads((tmp_path / "runs" / "scores.json").read_text())["eval/avg_loss"] < 0.1
    fields = json.loads((tmp_path / "runs" / "tuned-hf" / "config.json").read_text())
    assert (fields["vocab_size"], fields["eos_token_id"][-1]) == (1026, 1025)


@pytest.mark.exhaustive
def test_the_tutorial_from_a_budget_to_the_final_command(tmp_path):
    follow(TUTORIALS / "decide.md", tmp_path)

    forecast = json.loads((tmp_path / "forecast.json").read_text())
    assert forecast["flops"] == pytest.approx(8e12, rel=0.01)
    assert forecast["interval"][0] < forecast["loss"] < min(run["loss"] for run in forecast["held_out"])
    assert pyconfig.load(pyconfig.Request.parse(shlex.split(forecast["command"])[2:])).run.run_name == "ladder-target"


def commands(page):
    """Yields the command's name and its arguments, for each call of maxloom in the page's `sh` blocks."""
    for language, text in FENCE.findall(page.read_text()):
        if language == "sh":
            calls = re.findall(r"(?m)(?:maxloom |python MaxText/)(\w+)(?:\.py)?(.*)", text.replace("\\\n", " "))
            for name, arguments in calls:
                yield name, shlex.split(arguments, comments=True)


@each_page
def test_the_keys_of_every_command_and_yaml_block_load(page, monkeypatch):
    monkeypatch.chdir(kit.ROOT)
    for name, arguments in commands(page):
        assert (kit.ROOT / "MaxText" / "commands" / f"{name}.py").exists()
        if "luna_100m.yaml" not in arguments:  # The reader brings that file, and it decides which keys there are.
            pyconfig.load(pyconfig.Request.parse([word for word in arguments if not word.startswith("runs/")]))
    for language, block in FENCE.findall(page.read_text()):
        if language == "yaml" and not block.startswith("task:"):
            pyconfig.load(pyconfig.Request(overrides=yaml.safe_load(block)))


@each_page
def test_every_key_in_the_text_exists(page):
    text = page.read_text()
    keys = set()
    for code in re.findall(r"`([^`]+)`", FENCE.sub("", text)):
        if "(" not in code and not code.endswith("="):  # Those are arguments in Python.
            keys.update(re.findall(r"(?:^|[ '])([a-z]\w+)=", code))
    assert [key for key in sorted(keys - {"key"}) if not is_key(key) and key not in aliases.NAMES] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_every_link_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", FENCE.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page_and_the_code_names_only_pages_that_exist():
    readme = (kit.ROOT / "README.md").read_text()
    assert [page for page in PAGES[1:] if f"({page.relative_to(kit.ROOT)})" not in readme] == []
    sources = [*(kit.ROOT / "MaxText").rglob("*.py"), *(kit.ROOT / "configs").rglob("*.yml")]
    named = {name for source in sources for name in re.findall(r"docs/[\w/-]+\.md", source.read_text())}
    assert [name for name in named if not (kit.ROOT / name).exists()] == []
