"""The HTML report."""

import json
import re
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pytest
from etils import epath

from MaxText import cli, tokenizer
from MaxText.telemetry import report
from MaxText.telemetry.charts import Line, chart
from tests import kit

HOSTILE = "<img src=x onerror=alert(1)>&\"'"


class Page(HTMLParser):
    """A report as it looks with these switches on."""

    def __init__(self, text, *on):
        super().__init__()
        self.tags = []
        self.texts = []
        for switch in ("tokens", "smooth", "log"):
            hidden = f"no-{switch}" if switch in on else switch
            text = re.sub(
                rf'<div class="(?:[\w-]+ )*{hidden}(?: [\w-]+)*"><figure>.*?</figure></div>', "", text, flags=re.S
            )
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def lines(self, kind="curve"):
        """The pixel coordinates of each line of this kind, as [points, 2]."""
        lines = []
        series = None
        for tag, attributes in self.tags:
            if tag == "g" and attributes.get("class", "").startswith(("series", "axis")):
                series = attributes["class"]
            elif tag == "path" and series == f"series {kind}":
                lines.append(np.array(re.findall(r"-?[\d.]+", attributes["d"]), float).reshape(-1, 2))
        return lines


def test_runs_overlay_and_names_stay_text(tmp_path, unbroken):
    first = unbroken.copy(tmp_path, without=[4, 5]).train()
    second = unbroken.copy(tmp_path / "elsewhere").path
    config = second / "config.yml"
    config.write_text(re.sub(r"(?m)^prompt: .*", "prompt: </td><script>alert(1)</script>", config.read_text()))
    with (second / "metrics.jsonl").open("a") as metrics:
        metrics.write(
            json.dumps({"step": 5.0, "data/tokens": 8, f"data/tokens/{HOSTILE}": 2, "eval/avg_loss": 1.5})
            + '\n{"step": 6'
        )
    second = second.rename(second.with_name(HOSTILE))
    keys = [f"base_output_directory={tmp_path}", "run_name=run"]
    assert (
        cli.main(["report", *keys, f"report_runs={json.dumps([str(second)])}", f"report_path={tmp_path}/both.html"])
        == 0
    )

    page = Page((tmp_path / "both.html").read_text())
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert not {"src", "href", "onerror"} & {name for _, attributes in page.tags for name in attributes}
    assert "://" not in (tmp_path / "both.html").read_text()
    expected = {HOSTILE, "</td><script>alert(1)</script>", "Evaluation loss", "Sources", "1.5000"}
    assert expected | {f"{first.metric()[-1][1]:.4f}", "finished", "Lost steps"} <= set(page.texts)
    assert len(page.lines("restart")) == 4
    for line in page.lines()[:2]:  # Higher losses are drawn higher up, to scale.
        assert np.corrcoef(line[:, 1], [loss for _, loss in first.metric()])[0, 1] < -0.9999

    assert cli.main(["report", *keys]) == 0
    assert len(Page((first.path / "report.html").read_text()).lines()) == 4


def logged(folder, name, **keys):
    """Writes a run of 200 steps whose batch grows fourfold at step 100, and whose loss falls by a constant factor."""
    (folder / name).mkdir()
    (folder / name / "config.yml").write_text(json.dumps({"run_name": name, "steps": 200} | keys))
    records = []
    for step in range(200):
        tokens = 10 * (step + 1) + 30 * max(step - 99, 0)
        loss = 0.97**step * (1.1 if step % 2 else 1 / 1.1)
        records.append({"step": step, "learning/loss": loss, "learning/phase": step // 100, "data/tokens": tokens})
        records[-1] |= {"data/tokens/web": 0.75 * tokens, "data/tokens/code": 0.25 * tokens}
        if step % 100 == 99:
            records.append(
                {"step": step, "eval/news/loss": 2.5, "eval/ema/news/loss": 2.25, "eval/tasks/quiz/acc": 0.5}
            )
    (folder / name / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / name / "samples.jsonl").write_text(json.dumps({"step": 199, "prompt": "a", "completion": HOSTILE}) + "\n")


def test_the_switches_the_phases_the_evaluations_and_the_differing_keys(tmp_path):
    logged(tmp_path, "first", learning_rate=0.1)
    logged(tmp_path, "second", learning_rate=0.2, ema_decay=0.0)
    assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=first", "report_runs=second"]) == 0
    text = (tmp_path / "first" / "report.html").read_text()

    def phase_begins_at(page):
        curve = page.lines()[0]
        return (page.lines("phase")[0][0, 0] - curve[0, 0]) / (curve[-1, 0] - curve[0, 0])

    assert phase_begins_at(Page(text)) == pytest.approx(0.5, abs=0.01)
    assert phase_begins_at(Page(text, "tokens")) == pytest.approx(0.2, abs=0.01)

    def bend(*switches):
        curve = Page(text, *switches).lines()[0][5:-5]
        return np.abs(curve[:, 1] - np.polyval(np.polyfit(*curve.T, 1), curve[:, 0])).max()

    assert bend("log", "smooth") < bend("log") / 4 < bend() / 40

    page = Page(text)
    assert {"eval/news/loss", "eval/tasks/quiz/acc", "2.2500 (step 199)", "75.0%", HOSTILE} <= set(page.texts)
    assert len(page.lines("average")) == 2 and "Source shares" not in text
    differing = Page(text.split("Keys in which the runs differ")[1].split("<h2>")[0]).texts
    assert [cell for cell in differing if cell.strip()] == ["Key", "first", "second", "learning_rate", "0.1", "0.2"]


def test_a_long_curve_is_thinned_without_losing_a_spike_or_a_nan():
    values = np.linspace(3, 2, 100_000)
    values[54_321] = 9
    values[70_000] = np.nan
    drawing = chart("Loss", [Line("run", "red", list(enumerate(values)))])
    [line] = Page(drawing).lines()
    assert len(line) <= 800 and (line[:, 1] < np.median(line[:, 1]) - 100).sum() == 1
    assert np.isfinite(line).all()
    assert [text for text in Page(drawing).texts if "step 70000" in text] == ["run, step 70000: nan"]


@pytest.mark.parametrize("values", [[2.0], [0.0, 0.0], [np.nan, np.inf], [3e-9, 1e-9], [1.0, 1e38], [0.3, 0.1 + 0.2]])
def test_odd_curves_are_drawn_inside_the_chart(values):
    page = Page(chart("Loss", [Line("a\0run", "red", list(enumerate(values)))]))
    dots = [(float(dot["cx"]), float(dot["cy"])) for tag, dot in page.tags if tag == "circle"]
    assert len(dots) == len(values)
    assert all(0 <= x <= 520 and 0 <= y <= 260 for x, y in dots)


def test_a_run_that_does_not_exist_is_refused(tmp_path, capsys):
    assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=absent"]) == 2
    assert "There is no run in" in capsys.readouterr().err


def test_losses_per_token_of_other_tokenizers_are_never_set_side_by_side(tmp_path):
    for name, path in {"first": "bytes", "second": "bytes", "third": "assets/tokenizer.demo"}.items():
        logged(tmp_path, name)
        tokenizer.save(
            tokenizer.load(kit.config(tokenizer_path=path).tokenizer), epath.Path(tmp_path / name / "tokenizer")
        )
        with (tmp_path / name / "metrics.jsonl").open("a") as metrics:
            metrics.write(json.dumps({"step": 199, "eval/news/bits_per_byte": 1.25}) + "\n")
    assert cli.main(["report", f"base_output_directory={tmp_path}", "report_runs=first,second,third"]) == 0
    text = (tmp_path / "first" / "report.html").read_text()

    def runs_shown_with(label):
        parts = re.findall(r"(?s)<figure>.*?</figure>|<table>.*?</table>", text)
        return {tuple(sorted(set(re.findall(r">(first|second|third)<", part)))) for part in parts if label in part}

    for per_token in (">Loss", "Last loss", "eval/news/loss"):
        assert runs_shown_with(per_token) == {("first", "second"), ("third",)}
    for comparable in ("eval/news/bits_per_byte", "eval/tasks/quiz/acc"):
        assert runs_shown_with(comparable) == {("first", "second", "third")}
    assert "losses per token cannot be compared" in text


@pytest.mark.parametrize("name", ["events.jsonl", "metrics.jsonl", "config.yml"])
@pytest.mark.slow
def test_a_changed_letter_in_a_key_stops_neither_a_report_nor_a_resume(tmp_path, unbroken, capsys, name):
    run = unbroken.copy(tmp_path, without=[5])
    text = (run.path / name).read_text()
    keys = set(re.findall(r'"[\w/]+":', text)) or {"max_target_length:", "load_parameters_path:"}
    damaged = text
    for key in sorted(keys):  # Each in a line of its own.
        for line in {line.partition(", ")[0]: line for line in text.splitlines(True) if key in line}.values():
            changed = line.replace(key, f"{key[:2]}Q{key[3:]}")
            damaged = damaged.replace(line, changed) if name == "config.yml" else damaged + changed
    (run.path / name).write_text(damaged)
    with mock.patch.object(report, "chart", return_value=""):
        assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=run"]) == 0
    assert run.train().saved() == [0, 2, 4, 5]
    assert re.search(rf"{name}(, line \d+)? is damaged", capsys.readouterr().err)
