"""Prints docs/configuration.md: `python -m MaxText.pyconfig.reference > docs/configuration.md`."""

import re

from MaxText.pyconfig.aliases import RENAMED
from MaxText.pyconfig.config import OWNERS
from MaxText.pyconfig.files import BASE
from MaxText.pyconfig.limits import LIMITS

_KEY_LINE = re.compile(r"(\w+):(.*?)  # (.*)")
_PREFACE = """\
# Configuration

Every command takes `[CONFIG] key=value...`. This page lists every key. Most runs need only the first table; the end
of the page says [which setting wins](#which-setting-wins). It is generated from `configs/base.yml`."""
_RULES = """
## Which setting wins

A later source wins over an earlier one:

1. The packaged `base.yml`, also when it is given as CONFIG.
2. What the command implies: the demo, or the saved shape of the run or weights that it opens.
3. CONFIG, over its `base_config` chain. A parent is looked for beside its child, then among the packaged configs.
4. `M_<KEY>` environment variables and `key=value` arguments. Setting a key in both is an error.

A `model_name` preset goes in just below the source that names it. A value replaces the earlier one whole; only a
preset's `logical_axis_rules` merge, replacing rules of the same name and moving to the end. On the command line a list
is `key=[a,b]` or `key=a,b`, and in YAML a lone value is a list of one. Integers must fit 64 bits, and other numbers
float32.

A key that takes text keeps it as typed: `run_name: 1.10` is the folder `1.10`. CONFIG may also be JSON. A CONFIG that
sets no key is refused.

A key marked *hint* has no effect in this design, and a line at start-up says so. Changing a key marked
*refused* is an error.

## Keys of today's MaxText

Both spellings of a renamed key work, and stored files use the one on the right. A file or a command line that gives
both with different values is refused.

| MaxText's spelling | Here |
|---|---|
{renamed}
| `enable_wandb=true` with `wandb_project_name` | `wandb_project` |

`compile_xla_flags` is one string, with spaces between the flags. In YAML, the `dpo.` and `lora.` keys may be nested.

`MaxText/pyconfig/unbuilt.yml` lists MaxText's keys that maxloom does not build. One of them is accepted quietly when
its value asks for nothing new, as its default usually does. Otherwise it is a hint if it only tunes a kernel, a
schedule or a service, and is refused if it would change results."""


def render() -> str:
    """Returns the page, with a table for each `## ` heading of base.yml."""
    lines = [_PREFACE]
    for line in BASE.read_text(encoding="utf-8").splitlines():
        if line.startswith("## "):
            lines += ["", line, "", "| Key | Default | Meaning |", "|---|---|---|"]
        elif match := _KEY_LINE.fullmatch(line):
            lines.append(_table_row(*match.groups()))
    renamed = [f"| `{theirs}` | `{ours}` |" for theirs, ours in RENAMED.items() if ours in OWNERS]
    lines.append(_RULES.format(renamed="\n".join(renamed)))
    return "\n".join(lines)


def descriptions() -> dict[str, tuple[str, str]]:
    """Returns each key's default and meaning, as base.yml writes them."""
    matches = map(_KEY_LINE.fullmatch, BASE.read_text(encoding="utf-8").splitlines())
    return {match[1]: (match[2].strip(), match[3]) for match in matches if match}


def _table_row(key: str, default: str, meaning: str) -> str:
    section = OWNERS[key]
    if key in section.hints:
        meaning += f" *Hint: {section.hints[key]}.*"
    if key in section.refused:
        meaning += f" *Refused: {section.refused[key]}.*"
    if key in LIMITS:
        meaning += f" At most {LIMITS[key]:,}."
    shown = f"`{default.strip()}`" if default.strip() else "see `base.yml`"
    meaning = meaning.replace("<", "&lt;").replace("|", "\\|")
    return f"| `{key}` | {shown} | {meaning} |"


if __name__ == "__main__":
    print(render())
