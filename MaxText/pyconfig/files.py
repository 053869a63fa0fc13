"""Finds and reads YAML files, the packaged ones included."""

import functools
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from MaxText.errors import Refusal

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has configs/ and assets/ inside the package; a checkout has them beside it.
ROOT = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
CONFIGS = ROOT / "configs"
BASE = CONFIGS / "base.yml"
# Keys that a run stores and that no user sets, with their values in a new run. `store/migrate.py` gives any others.
STORED_ONLY = {"muon_include_mtp": True}
_TEXT_FIELDS = ("name", "files", "tokenizer")  # Within the entries of a list.


class _Loader(yaml.SafeLoader):
    """YAML's safe loader, which here refuses a key that is set twice instead of keeping the last."""

    key = ""  # The key whose value the text is. Empty for a file of keys.
    keeps_text = False  # Whether a value that its key takes as text stays as typed, where YAML would see a number.

    def construct_document(self, node: yaml.Node) -> Any:
        if self.keeps_text and self.key:
            _keep_text(self.key, node)
        elif self.keeps_text and isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                _keep_text(str(key.value), value)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: yaml.ScalarNode | yaml.MappingNode) -> str:
        """JSON escapes an emoji as two halves of UTF-16, which PyYAML leaves apart."""
        text = super().construct_scalar(node)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


# A run_name such as 2025-01-31 is text.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def _keep_text(key: str, node: yaml.Node) -> None:
    """Marks as text the values of a key that takes text: 1.10 is no 1.1, 12:30 no 750, and `no` is a word."""
    if not isinstance(defaults().get(key), str | list | dict) and key not in _TEXT_FIELDS:
        return
    if isinstance(node, yaml.MappingNode):  # An entry of data_mixture, eval_sets or phases, or the keys of sweep.
        for field, value in node.value:
            _keep_text(str(field.value), value)
    elif isinstance(node, yaml.SequenceNode):
        for entry in node.value:
            _keep_text(key, entry)
    elif node.tag.endswith((":int", ":float", ":bool")):
        node.tag = "tag:yaml.org,2002:str"


def parse_yaml(content: str | bytes, origin: str, keeps_text: bool = False, key: str = "") -> Any:
    """Returns the value of a YAML text. PyYAML decodes bytes as UTF-8, or as UTF-16 after a byte order mark."""
    try:
        loader = _Loader(content)
        loader.keeps_text = keeps_text
        loader.key = key
        return loader.get_single_data()
    except yaml.MarkedYAMLError as error:
        text = getattr(error.problem_mark, "buffer", None) or ""
        if ":\xa0" in text:  # As copied from a web page. It looks right, and YAML blames another line.
            number = text.count("\n", 0, text.index(":\xa0")) + 1
            raise Refusal(f"{origin}, line {number} has a no-break space after a colon. Type a plain one.") from None
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        line_number = len(content[: error.position + 1].splitlines())
        raise Refusal(f"{origin}, line {line_number} is not UTF-8 text: {error.reason}. Save it as UTF-8.") from None


def read_keys(path: Path) -> dict[str, Any]:
    """Returns the `key: value` lines of a YAML file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None
    keys = parse_yaml(content, str(path), keeps_text=path != BASE)
    if not isinstance(keys, dict | None):
        raise Refusal(f"{path} should hold 'key: value' lines, but holds a {type(keys).__name__}.")
    return {str(key): value for key, value in (keys or {}).items()}


@functools.cache
def defaults() -> dict[str, Any]:
    """Returns the keys of the packaged base.yml. Callers share the dict, and must not change it."""
    return read_keys(BASE) | STORED_ONLY


def find_config(name: str, beside: Path = Path()) -> Path:
    """Returns the file as it is named, else the packaged config of that name."""
    short = name.removeprefix("MaxText/").removeprefix("configs/")
    for path in (beside / Path(name).expanduser(), CONFIGS / short, CONFIGS / f"{short}.yml"):
        if path.is_file():
            return path.resolve()
    raise Refusal(f"There is no config {name}, neither in {beside.resolve()} nor among the packaged ones in {CONFIGS}.")


def find_asset(name: str, beside: Path) -> str:
    """Returns the path as it is named if that exists, else its namesake beside the config or in the package."""
    if name and "://" not in name and not Path(name).exists():
        for path in (beside / name, ROOT / name):
            if path.exists():
                return str(path)
    return name
