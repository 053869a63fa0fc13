"""Accounts for the fields of a record or of a turn. Each is used, known to be harmless, or a reason to stop and ask.

The refusals here begin in the middle of a sentence: the caller puts the record's place in front.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from MaxText.data.chat import cells
from MaxText.errors import Refusal

# A name that ends with one of these words describes a record, and is no part of it: id, prompt_id, chosen_model.
_DESCRIPTIONS = re.compile(
    r"(id|uuid|guid|uid|idx|index|key|hash|md5|sha\d*|number|source|src|origin|dataset|subset|split|file|filename|path"
    r"|url|link|license|version|category|categories|subcategory|type|kind|task|topic|subject|domain|tag|skill|flag|lang"
    r"|language|locale|model|generator|author|annotator|name|score|rating|rank|reward|quality|difficulty|level|status"
    r"|count|length|date|time|timestamp|at|created|updated|meta|metadata|info|stat|annotation|format|remark)s?"
)
# A name with one of these words may change what is to be learned, even where it holds only numbers.
_INSTRUCTIONS = re.compile(
    r"(weight|mask|masked|loss|label|train|training|trainable|kto|preference|preferred|winner|better|thinking"
    r"|answer|output|response|completion|target|solution|result|question|instruction|prompt|input|context)s?"
)
# A name that begins or ends with one of these counts or tests something, whatever its other words are.
_MEASURES = {"n", "num", "is", "in", "has", "len", "tokens", "size", "score", "rating"}
_NO_TEXT = re.compile(r"(?i)[-+]?[\d.,]*\d(e[-+]?\d+)?%?|true|false|nan|null|none|n/a")  # As a CSV file holds values.
_WORD = re.compile(r"[A-Z]?[a-z]+\d*|[A-Z]+(?![a-z])|\d+")
_ROLES = {"system", "user", "assistant", "tool", "human", "gpt"}
_RENDERINGS = ("text", "prompt", "formatted", "formatted_text")  # Columns that may hold a record written out whole.
_SHORTEST_EXCERPT = 20  # Characters. A shorter text may be found in another by chance.
# With more words than this, a `source` is a passage to work on, and a `task` is an instruction.
_MOST_WORDS = {"source": 40, "src": 40, "task": 5, "info": 5}


@functools.lru_cache(4096)
def key_of(name: str) -> str:
    """Returns a name in the form in which names are compared: `System Prompt` is `system_prompt`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


class Fields:
    """The fields of a record or of a turn. A reader takes those that it uses, and then has the others checked."""

    def __init__(self, row: Mapping[Any, Any], ignored: Collection[str] = (), is_columnar: bool = False) -> None:
        self.names = [str(name) for name in row]
        self._is_columnar = is_columnar
        self._ignored = set(map(key_of, ignored))
        self._left: dict[str, tuple[str, Any]] = {}  # Each field's own name and its cell, by key.
        self._used: list[Any] = []
        self.add(row)

    def add(self, row: Mapping[Any, Any]) -> None:
        for name, cell in row.items():
            key = key_of(str(name))
            if key in self._ignored or (key in self._left and cells.is_empty(cell)):
                continue
            if key in self._left and not cells.is_empty(self._left[key][1]):
                raise Refusal(f" has both {self._left[key][0]} and {name}. Rename one.")
            self._left[key] = (str(name), cell)

    @property
    def left(self) -> list[str]:
        """The names of the fields that have not been taken."""
        return [name for name, _ in self._left.values()]

    def has(self, names: Iterable[str]) -> bool:
        """Returns whether one of these fields is there and not yet taken, even if it is empty."""
        return any(key_of(name) in self._left for name in names)

    def first(self, names: Iterable[str]) -> str:
        """Returns the first of these names whose field is not empty, or else an empty text."""
        return next((name for name in names if key_of(name) in self._left and not cells.is_empty(self.get(name))), "")

    def get(self, name: str) -> Any:
        if not name or key_of(name) not in self._left:
            return None
        return cells.plain(self._left[key_of(name)][1], self._is_columnar)

    def take(self, *names: str) -> Any:
        """Returns the first of these fields that is not empty, which then counts as used. None if there is none."""
        name = self.first(names)
        value = self.get(name)
        if name:
            del self._left[key_of(name)]
            self._used.append(value)
        return value

    def check_the_rest(self, noun: str) -> None:
        """Refuses the fields that have not been taken, unless they are harmless. `noun` says what they are called."""
        unknown = [name for name, cell in self._left.values() if not self._is_harmless(name, cell)]
        if unknown:
            shown = ", ".join(f"{name}={self._left[key_of(name)][1]!r:.40}" for name in unknown[:5])
            listed = ",".join([*sorted(self._ignored), *unknown])
            raise Refusal(
                f" has the {noun}{'s' if len(unknown) > 1 else ''} {shown}, which training would not read.\n"
                "Put what the model should see into the prompt or the answer, "
                f"or add 'ignored_data_columns=[{listed}]'."
            )

    def _is_harmless(self, name: str, cell: Any) -> bool:
        is_description, is_instruction = _meaning_of(name)
        if is_description:
            most_words = _MOST_WORDS.get(key_of(name).rpartition("_")[2])
            if not most_words or not isinstance(cell, str) or len(cell.split()) <= most_words or cell[0] in "[{":
                return True
        try:
            value = cells.parsed(cells.plain(cell))
        except Refusal:  # It is binary, such as an image.
            return False
        if cells.is_empty(value) or (key_of(name) == "weight" and value in (1, "1", "1.0")):
            return True
        texts = [text for text in cells.texts_in(value) if not _NO_TEXT.fullmatch(text)]
        if not texts and not is_instruction:
            return True
        return self._repeats(key_of(name), list(cells.texts_in(value)))

    def _repeats(self, key: str, texts: list[str]) -> bool:
        """Returns whether the texts say nothing but what the used fields do, as UltraFeedback's `messages`."""
        used = [text for value in self._used for text in cells.texts_in([value, cells.parsed(value)])]
        shortest = 1 if key == "prompt" else _SHORTEST_EXCERPT

        def is_used(text: str) -> bool:
            return text in _ROLES or text in used or (len(text) >= shortest and any(text in whole for whole in used))

        if texts and all(map(is_used, texts)):
            return True
        parts = {text for value in self._used for text in cells.texts_in(cells.parsed(value))} - _ROLES
        return key in _RENDERINGS and len(texts) == 1 and all(part in texts[0] for part in parts)


@functools.lru_cache(4096)
def _meaning_of(name: str) -> tuple[bool, bool]:
    """Returns whether a name only describes its record, and whether it may tell how to train on it."""
    words = [word.lower() for word in _WORD.findall(name)]
    if not words:  # Such as the index that pandas writes.
        return False, False
    is_instruction = any(map(_INSTRUCTIONS.fullmatch, words)) and _MEASURES.isdisjoint((words[0], words[-1]))
    is_description = bool(_DESCRIPTIONS.fullmatch(words[-1])) or words[0] in ("score", "rating")
    if words[0] == "kto" or words[-2:] == ["answer", "key"]:
        is_description = False
    return is_description, is_instruction
