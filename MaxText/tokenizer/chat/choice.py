"""Chooses the chat template, and puts it into the tokenizer, with which it goes into the run and into an export."""

import json
from collections.abc import Mapping, Sequence

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.tokenizer import Tokenizer, hf_export, hf_folder, hf_json, hugging_face, locate
from MaxText.tokenizer.chat import template as templates
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.hugging_face import FOR_EXPORT, HuggingFaceTokenizer
from MaxText.tokenizer.prepared import PreparedTokenizer

DEFAULT_TOKENS = ("<|im_start|>", "<|im_end|>")
_BUILT_IN = "chatml"  # The value of `chat_template` that names the default one.
_CONFIG = hugging_face.SETTINGS[0]
# ChatML, with the common form of tools. OPEN, CLOSE, START and REASONING stand for Jinja.
_DEFAULT = r"""{{- START -}}
{%- if tools -%}
  {{- OPEN + 'tools\n' + tools | map('tojson') | join('\n') + CLOSE + '\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- OPEN + message.role + '\n' -}}
REASONING
  {{- message.content if message.content is string else (message.content | tojson if message.content else '') -}}
  {%- for call in message.tool_calls or [] -%}
    {%- set function = call.function or call -%}
    {%- set arguments = function.arguments if function.arguments is string else function.arguments | tojson -%}
    {{- '<tool_call>{"name": ' + function.name | tojson + ', "arguments": ' + arguments + '}</tool_call>' -}}
  {%- endfor -%}
  {{- CLOSE + '\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- OPEN + 'assistant\n' -}}
{%- endif -%}
"""
_REASONING = r"""  {{- '<think>\n' + message.reasoning_content + '\n</think>\n' if message.reasoning_content -}}
"""


def with_named_template(config: Config, tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer with the template that the keys name, if they do."""
    if config.chat.chat_template == _BUILT_IN:
        return _with_built_in(config, tokenizer, room=tokenizer.vocab_size)
    sources = _named_sources(config)
    return _with_templates(_matching_specials(config, tokenizer), sources) if sources else tokenizer


def for_training(config: Config, tokenizer: Tokenizer, room: float) -> Tokenizer:
    """Returns the tokenizer with the named template, its own, or the default. It grows to `room` tokens at most."""
    if config.chat.chat_template != _BUILT_IN:
        tokenizer = with_named_template(config, tokenizer)
        if ChatTemplate.of(tokenizer):
            return tokenizer
        console.say_once("note: the tokenizer has no chat template, so it gets the built-in one, chatml.")
    return _with_built_in(config, tokenizer, room)


def _with_built_in(config: Config, tokenizer: Tokenizer, room: float) -> Tokenizer:
    tokenizer = _matching_specials(config, tokenizer)
    lacking = [token for token in DEFAULT_TOKENS if token not in tokenizer.specials()]
    is_frozen = config.lora.enable_lora or config.optimizer.trainable_parameters_mask
    # A frozen embedding cannot learn a new token, and a branch's optimizer state has no room for one.
    may_grow = not is_frozen and not config.checkpoint.load_full_state_path
    is_asked_for = config.chat.chat_template == _BUILT_IN and not lacking
    if is_asked_for or (may_grow and tokenizer.vocab_size + len(lacking) <= room):
        opening, closing = map(repr, DEFAULT_TOKENS)
        tokenizer = _with_tokens(tokenizer, lacking)
    elif tokenizer.eos_id is not None:
        opening, closing = "'### '", repr(_name_of(tokenizer, tokenizer.eos_id))
    else:
        raise Refusal("The tokenizer has neither a chat template nor an EOS to end turns with. Set chat_template.")
    has_bos = config.tokenizer.add_bos and tokenizer.bos_id is not None
    start = repr(_name_of(tokenizer, tokenizer.bos_id) if has_bos else "")
    if start == opening and config.data.data_rules > 1:  # SmolLM2's BOS is the token that opens a turn.
        start = repr("")
    source = _DEFAULT.replace("OPEN", opening).replace("CLOSE", closing).replace("START -", f"{start} -")
    source = source.replace("REASONING\n", _REASONING if config.data.data_rules > 1 else "")
    return _with_templates(tokenizer, {templates.DEFAULT: source})


def _named_sources(config: Config) -> dict[str, str]:
    keys = config.chat
    if keys.chat_template:
        if "{" not in keys.chat_template:
            raise Refusal(f"chat_template={keys.chat_template:.60} is no Jinja. For a file, set chat_template_path.")
        return {templates.DEFAULT: keys.chat_template}
    path = keys.chat_template_path
    if not path:
        return {}
    try:
        sources = _sources_at(path, config.data.hf_access_token)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise Refusal(f"chat_template_path={path} cannot be read: {error}. Save it as UTF-8 Jinja or JSON.") from None
    if not any(source.strip() for source in sources.values()):
        raise Refusal(f"chat_template_path={path} has no chat template. Name a Jinja file, or a chat model.")
    return sources


def _sources_at(path: str, token: str) -> dict[str, str]:
    if not path.startswith("hf://") and storage.is_file(str(storage.locate(path))):
        content = storage.read(storage.locate(path))
        if path.lower().endswith(".json"):
            return templates.sources_in({}, json.loads(content))
        return templates.sources_in({hf_folder.TEMPLATE: content}, {})
    if not locate.has_tokenizer(path, token):
        return {}
    folder = locate.with_side_files(locate.find(path, "auto", token), token)
    template = ChatTemplate.of(folder.tokenizer()) if folder else None
    return dict(template.sources) if template else {}


def _matching_specials(config: Config, tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer as one of Hugging Face's that finds special tokens in text, where a template puts them."""
    if tokenizer.kind != "huggingface":
        without_rules = config.tokenizer.model_copy(update={"lowercase": False, "special_markers": ()})
        converted = hf_export.files(PreparedTokenizer(tokenizer, without_rules), config.tokenizer.add_bos)
        if not converted:
            raise Refusal(f"tokenizer_type={tokenizer.kind} cannot have a chat template. Use a single tokenizer.")
        tokenizer = hf_folder.Folder(converted).tokenizer()
    files = tokenizer.files()
    return tokenizer if files.pop(hugging_face.SPECIALS_ARE_TEXT, None) is None else HuggingFaceTokenizer(files)


def _with_tokens(tokenizer: Tokenizer, names: Sequence[str]) -> Tokenizer:
    files = tokenizer.files()
    spec = json.loads(files[hugging_face.FILE])
    new = [{"id": i} | hf_json.added_token(name, special=True) for i, name in enumerate(names, tokenizer.vocab_size)]
    spec["added_tokens"] = [*(spec.get("added_tokens") or ()), *new]
    return HuggingFaceTokenizer(files | {hugging_face.FILE: json.dumps(spec).encode()}) if names else tokenizer


def _with_templates(tokenizer: Tokenizer, sources: Mapping[str, str]) -> Tokenizer:
    files = {name: content for name, content in tokenizer.files().items() if not name.endswith(".jinja")}
    settings = templates.settings_in(files)
    settings.pop("chat_template", None)
    for role, token in {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}.items():
        if role not in settings and token is not None:
            settings[role] = _name_of(tokenizer, token)
    files[FOR_EXPORT + _CONFIG] = json.dumps(settings, indent=2).encode()
    for name, source in sources.items():
        path = hf_folder.TEMPLATE if name == templates.DEFAULT else f"{hf_folder.MORE_TEMPLATES}/{name}.jinja"
        files[FOR_EXPORT + path] = source.encode()
    return HuggingFaceTokenizer(files)


def _name_of(tokenizer: Tokenizer, token: int | None) -> str:
    names = [name for name, own in tokenizer.specials().items() if own == token]
    if not names:
        raise Refusal(
            f"The tokenizer's token {token} is not found in text, so no template can write it. Set chat_template."
        )
    return names[0]
