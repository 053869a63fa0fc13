"""The HTML report."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

from MaxText import cli
from MaxText.telemetry.charts import Line, chart

HOSTILE = "<img src=x onerror=alert(1)>&\"'"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.texts = []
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
    expected = {HOSTILE, "</td><script>alert(1)</script>", "Evaluation loss", f"{HOSTILE}, step 5: 0.25", "1.5000"}
    assert expected | {f"{first.metric()[-1][1]:.4f}", "finished", "Lost steps"} <= set(page.texts)
    assert len(page.lines("restart")) == 4
    for line in page.lines()[:2]:  # Higher losses are drawn higher up, to scale.
        assert np.corrcoef(line[:, 1], [loss for _, loss in first.metric()])[0, 1] < -0.9999

    assert cli.main(["report", *keys]) == 0
    assert len(Page((first.path / "report.html").read_text()).lines()) == 4


def test_a_long_curve_is_thinned_without_losing_a_spike_or_a_nan():
    values = np.linspace(3, 2, 100_000)
    values[54_321] = 9
    values[70_000] = np.nan
    drawing = chart("Loss", [Line("run", "red", list(enumerate(values)))])
    [line] = Page(drawing).lines()
    assert len(line) <= 800 and (line[:, 1] < np.median(line[:, 1]) - 100).sum() == 1
    assert np.isfinite(line).all()
    assert [text for text in Page(drawing).texts if "step 70000" in text] == ["run, step 70000: nan"]


@pytest.mark.parametrize("values", [[2.0], [0.0, 0.0], [np.nan, np.inf], [3e-9, 1e-9], [1.0, 1e38]])
def test_odd_curves_are_drawn_inside_the_chart(values):
    page = Page(chart("Loss", [Line("a\0run", "red", list(enumerate(values)))]))
    dots = [(float(dot["cx"]), float(dot["cy"])) for tag, dot in page.tags if tag == "circle"]
    assert len(dots) == len(values)
    assert all(0 <= x <= 520 and 0 <= y <= 260 for x, y in dots)


def test_a_run_that_does_not_exist_is_refused(tmp_path, capsys):
    assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=absent"]) == 2
    assert "There is no run in" in capsys.readouterr().err
