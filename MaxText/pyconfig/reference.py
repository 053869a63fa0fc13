"""Prints docs/configuration.md: `python -m MaxText.pyconfig.reference > docs/configuration.md`."""

import re

from MaxText.pyconfig.config import OWNERS
from MaxText.pyconfig.files import BASE

_PREFACE = """\
# Configuration

Generated from `configs/base.yml` by `python -m MaxText.pyconfig.reference`.

Every command takes `[CONFIG] key=value...`. Later sources win:

1. The packaged `base.yml`, also when it is given as CONFIG.
2. What the command implies: the demo, or the saved shape of the run or weights that it opens.
3. CONFIG, over its `base_config` chain. A parent is sought beside its child, then among the packaged configs.
4. `M_<KEY>` variables and `key=value` arguments. Setting a key in both is an error.

A `model_name` preset goes in just below the source that names it. Values replace whole; only a preset's
`logical_axis_rules` merge, replacing their namesakes and moving to the end. On the command line a list is
`key=[a,b]` or `key=a,b`.

A key *works*, or is a *hint* (it has no effect in this design, and a start-up line says so), or is *refused*
(changing it is an error)."""


def render() -> str:
    lines = [_PREFACE]
    for line in BASE.read_text(encoding="utf-8").splitlines():
        if line.startswith("## "):
            lines += ["", line, "", "| Key | Default | Class | Meaning |", "|---|---|---|---|"]
        elif match := re.fullmatch(r"(\w+):(.*?)  # (.*)", line):
            key, default, meaning = match.groups()
            kind = "works"
            for name, reasons in (("hint", OWNERS[key].hints), ("refused", OWNERS[key].refused)):
                if key in reasons:
                    kind, meaning = name, f"{meaning} *{reasons[key][0].upper()}{reasons[key][1:]}.*"
            shown = f"`{default.strip()}`" if default.strip() else "see `base.yml`"
            meaning = meaning.replace("<", "&lt;").replace("|", "\\|")
            lines.append(f"| `{key}` | {shown} | {kind} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render())
