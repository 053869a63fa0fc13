import json
import re
from html.parser import HTMLParser

import numpy as np

from MaxText import cli
from MaxText.telemetry.charts import Line, chart

HOSTILE = "<img src=x onerror=alert(1)>&\"'"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def lines(self):
        points = (attributes["points"] for tag, attributes in self.tags if tag == "polyline")
        return [np.array([pair.split(",") for pair in line.split()], float) for line in points]


def test_runs_overlay_and_names_stay_text(tmp_path, unbroken):
    first, second = unbroken.copy(tmp_path, without=[4, 5]).train(), unbroken.copy(tmp_path / "elsewhere").path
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
    expected = {HOSTILE, "</td><script>alert(1)</script>", "Evaluation loss", f"{HOSTILE}, step 5: 0.25", "1.5000"}
    assert expected | {f"{first.metric()[-1][1]:.4f}", "finished", "Lost steps"} <= set(page.texts)
    assert sum(attributes.get("class") == "restart" for _, attributes in page.tags) == 4
    for line in page.lines()[:2]:  # Higher losses are drawn higher up, to scale.
        assert np.corrcoef(line[:, 1], [loss for _, loss in first.metric()])[0, 1] < -0.9999

    assert cli.main(["report", *keys]) == 0
    assert len(Page((first.path / "report.html").read_text()).lines()) == 4


def test_a_long_curve_is_thinned_without_losing_a_spike_or_a_nan():
    values = np.linspace(3, 2, 100_000)
    values[54_321], values[70_000] = 9, np.nan
    drawing = chart("Loss", [Line("run", "red", list(enumerate(values)))])
    [line] = Page(drawing).lines()
    assert len(line) <= 800 and (line[:, 1] < np.median(line[:, 1]) - 100).sum() == 1
    assert drawing.count('class="broken"') == 1 and "nan" not in drawing


def test_a_run_that_does_not_exist_is_refused(tmp_path, capsys):
    assert cli.main(["report", f"base_output_directory={tmp_path}", "run_name=absent"]) == 2
    assert "There is no run in" in capsys.readouterr().err
