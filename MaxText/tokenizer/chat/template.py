"""Chat templates: where a tokenizer keeps them, and their rendering, which follows `transformers`' rules."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.sandbox
from jinja2 import nodes

from MaxText.errors import Refusal
from MaxText.tokenizer import hf_folder, hugging_face
from MaxText.tokenizer.chat.conversation import Conversation
from MaxText.tokenizer.protocol import Tokenizer

DEFAULT = "default"
_WITH_TOOLS = "tool_use"
_MARKS = "_generation_marks"  # The variable with the texts that go around each generation block.
_MOST_CAUSE_CHARS = 200


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """Writes conversations out as text."""

    sources: Mapping[str, str]  # Jinja, by name. Most models have only the default one.
    tokens: Mapping[str, Any]  # The special tokens that a template can name, such as `eos_token`.
    today: datetime.date | None = None  # The date that a template sees. None: the time at which it is rendered.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatTemplate | None":
        """Returns a tokenizer's template, if it has one."""
        files = tokenizer.files()
        settings = settings_in(files)
        prefix = hugging_face.FOR_EXPORT
        jinja = {name.removeprefix(prefix): text for name, text in files.items() if name.endswith(".jinja")}
        sources = sources_in(jinja, settings)
        if not sources:
            return None
        tokens: dict[str, Any] = {
            role: hf_folder.token_text(token)
            for role, token in settings.items()
            if role.endswith("_token") and isinstance(token, str | dict)
        }
        return cls(sources, tokens)

    def __post_init__(self) -> None:
        for source in self.sources.values():
            _compiled(source)

    @property
    def reads_the_date(self) -> bool:
        return any("strftime_now" in source for source in self.sources.values())

    def source_for(self, conversation: Conversation) -> str:
        name = _WITH_TOOLS if conversation.tools is not None and _WITH_TOOLS in self.sources else DEFAULT
        if name not in self.sources:
            raise Refusal(
                f" needs a default chat template, and there are only {', '.join(self.sources)}. Set chat_template."
            )
        return self.sources[name]

    def render(self, conversation: Conversation, as_prompt: bool = False, marks: tuple[str, str] = ("", "")) -> str:
        """Returns the text. `as_prompt` ends it with the start of the assistant's next turn.

        `marks` go around each of the template's generation blocks. A refusal begins in the middle of a sentence.
        """
        template = _compiled(self.source_for(conversation))
        variables = {**self.tokens, "documents": None, **conversation.options, _MARKS: marks}
        variables |= {"messages": conversation.messages, "tools": conversation.tools}
        variables["add_generation_prompt"] = as_prompt
        variables["strftime_now"] = (self.today or datetime.datetime.now()).strftime
        try:
            return template.render(variables)
        except Exception as error:  # A template is a program, and may raise anything.
            cause = str(error).rstrip(". ")[:_MOST_CAUSE_CHARS] or type(error).__name__
            raise Refusal(f" makes the chat template fail: {cause}. Mend it, or set another chat_template.") from None


def settings_in(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Returns the tokenizer_config.json among a tokenizer's files."""
    name = hugging_face.SETTINGS[0]
    return json.loads(files.get(hugging_face.FOR_EXPORT + name) or files.get(name) or b"{}")


def sources_in(jinja_files: Mapping[str, bytes], settings: Mapping[str, Any]) -> dict[str, str]:
    """Returns the templates by name: those in files, or else those in the settings."""
    sources = {}
    for path, content in jinja_files.items():
        name = DEFAULT if path == hf_folder.TEMPLATE else path.rpartition("/")[2].removesuffix(".jinja")
        sources[name] = content.decode("utf-8-sig")
    stated = settings.get("chat_template")
    if sources or not stated:
        return sources
    return {DEFAULT: stated} if isinstance(stated, str) else {entry["name"]: entry["template"] for entry in stated}


@functools.cache
def has_generation_blocks(source: str) -> bool:
    return any(name.name == _MARKS for name in _environment().parse(source).find_all(nodes.Name))


@functools.cache
def variables_of(source: str) -> set[str]:
    """Returns the names that a template reads from outside."""
    return jinja2.meta.find_undeclared_variables(_environment().parse(source))


class _GenerationBlocks(jinja2.ext.Extension):
    """The tag `{% generation %}`, with which a template says what the assistant writes."""

    tags = {"generation"}

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked", [nodes.Name(_MARKS, "load")]), [], [], body, lineno=line)

    def _marked(self, marks: tuple[str, str], caller: Callable[[], str]) -> str:
        return marks[0] + caller() + marks[1]


@functools.cache
def _environment() -> jinja2.Environment:
    extensions = [_GenerationBlocks, jinja2.ext.loopcontrols]
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions
    )
    environment.filters["tojson"] = _as_json
    environment.globals["raise_exception"] = _fail
    return environment


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    try:
        return _environment().from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise Refusal(
            f"Line {error.lineno} of the chat template is not valid Jinja: {error.message} Mend it."
        ) from None


def _as_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
