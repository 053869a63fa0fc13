"""Converts any of our tokenizers to the files that `transformers` loads, so that they give the ids of training."""

import json
import re
from collections.abc import Mapping

from MaxText import console
from MaxText.errors import Refusal
from MaxText.tokenizer import Tokenizer, hf_classes, hf_folder, hf_json, hugging_face, sentence_piece
from MaxText.tokenizer.hf_json import Json
from MaxText.tokenizer.prepared import PreparedTokenizer
from MaxText.tokenizer.tik_token import TiktokenTokenizer

# Both tokenizers encode this, as a check on the exported one.
_PROBE = "The loom's 12 shuttles cost 3.50 € — naïve?\n\n  def weave(warp):\treturn 織"
_CONFIG = hugging_face.SETTINGS[0]
# Settings that tokenizer.json has taken over, that point to other files, or that one version of `transformers` adds.
_DROPPED_SETTINGS = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "auto_map",
    "backend",
    "fast_tokenizer_files",
    "from_slow",
    "is_local",
    "local_files_only",
    "model_specific_special_tokens",
)
# Python lowers a sigma that ends a word to ς; the library lowers each letter by itself.
_LOWERCASE = [hf_json.replace(r"(?<=\p{Cased})Σ(?!\p{Cased})", "ς"), {"type": "Lowercase"}]


def files(tokenizer: PreparedTokenizer, add_bos: bool, is_export: bool = False) -> dict[str, bytes]:
    """Returns the files by name, chat templates included; or nothing, with a warning, if there is no such kind.

    An export is refused if they give other ids than training did. A run that converts its tokenizer learns the new ids.
    """
    spec = _tokenizer_json(tokenizer.inner)
    if spec is None:
        console.warn(f"transformers has no tokenizer of tokenizer_type={tokenizer.kind}, so none is written.")
        return {}
    own_files = tokenizer.files()
    specials_are_text = tokenizer.kind != "huggingface" or hugging_face.SPECIALS_ARE_TEXT in own_files
    _apply_text_rules(spec, tokenizer, specials_are_text)
    if {tokenizer.bos_id, tokenizer.eos_id} & set(tokenizer.marker_ids.values()):
        specials_are_text = False  # `transformers` can match BOS or EOS in text only if it matches both.

    names = {token_id: name for name, token_id in hf_json.vocabulary(spec).items()}
    names |= {token["id"]: token["content"] for token in spec["added_tokens"]}
    before = [tokenizer.bos_id] if add_bos and tokenizer.bos_id is not None else []
    if hf_json.ids_around_text(spec.get("post_processor"))[0] != before:
        spec["post_processor"] = hf_json.template({names[i]: i for i in before}, {})
    settings = _settings(tokenizer, spec, names, specials_are_text)
    if specials_are_text:  # So that a program that reads tokenizer.json alone does not match them either.
        own = hf_json.vocabulary(spec)
        spec["added_tokens"] = [
            token for token in spec["added_tokens"] if not (token["special"] and token["content"] in own)
        ]

    made = _kept_for_export(own_files)
    made[hugging_face.FILE] = json.dumps(spec).encode()
    made[_CONFIG] = json.dumps(settings, indent=2).encode()
    _compare(hf_folder.Folder(made).tokenizer(), tokenizer, is_export)
    return made


def _tokenizer_json(tokenizer: Tokenizer) -> Json | None:
    if tokenizer.kind == "huggingface":
        spec = json.loads(tokenizer.files()[hugging_face.FILE])
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        return spec | {"truncation": None, "padding": None, "added_tokens": spec.get("added_tokens") or []}
    if tokenizer.kind == "sentencepiece":
        spec = hf_json.from_sentencepiece(sentence_piece.parse(tokenizer.files()[sentence_piece.FILE]))
    elif tokenizer.kind in ("bytes", "tiktoken"):
        spec = hf_json.from_ranks(tokenizer, tokenizer.pattern if isinstance(tokenizer, TiktokenTokenizer) else "")
        spec["model"]["vocab"] |= tokenizer.specials()
    else:
        return None
    specials = sorted(tokenizer.specials().items(), key=lambda special: special[1])
    added_tokens = [{"id": token_id} | hf_json.added_token(name, special=True) for name, token_id in specials]
    return {"version": "1.0", "added_tokens": added_tokens} | spec


def _apply_text_rules(spec: Json, tokenizer: PreparedTokenizer, specials_are_text: bool) -> None:
    """Builds `special_markers` and `lowercase` into the spec."""
    added = {token["id"]: token for token in spec["added_tokens"]}
    own_ids = set(hf_json.vocabulary(spec).values())
    steps = []
    for marker, token_id in sorted(tokenizer.marker_ids.items(), key=lambda entry: -len(entry[0])):
        token = added.get(token_id)
        if token is None:  # An ordinary token cannot be given another text. `_compare` tells of it.
            continue
        is_never_seen = tokenizer.lowercase and token["content"] != token["content"].lower()
        if is_never_seen or (specials_are_text and token["special"]):  # The marker alone is matched, and so names it.
            if token_id in own_ids:
                hf_json.rename(spec, token_id, marker)
            token |= {"content": marker, "special": token_id in (tokenizer.bos_id, tokenizer.eos_id)}
        elif marker != token["content"]:  # Both are matched.
            steps.append(hf_json.replace(re.escape(marker), token["content"]))
            token["normalized"] = True
    if tokenizer.lowercase:
        steps += _LOWERCASE
    if steps:
        spec["normalizer"] = hf_json.normalizers(steps + ([spec["normalizer"]] if spec.get("normalizer") else []))


def _settings(tokenizer: PreparedTokenizer, spec: Json, names: Mapping[int, str], specials_are_text: bool) -> Json:
    """Returns tokenizer_config.json: the tokenizer's own, if it has one, in a form that versions 4 and 5 read alike."""
    own_files = tokenizer.files()
    kept = _kept_for_export(own_files).get(_CONFIG)
    own = json.loads(kept or "{}")
    if not kept and tokenizer.kind == "huggingface":  # Version 0.1.0 kept only the files that it read.
        own = hf_folder.Folder(own_files).settings
    settings = {key: value for key, value in own.items() if key not in _DROPPED_SETTINGS}
    roles = {"bos_token": tokenizer.bos_id, "eos_token": tokenizer.eos_id}
    # Settings that name one role may leave the other empty on purpose, as Qwen's do with BOS.
    is_stated = kept and any(own.get(role) for role in roles)
    for role, token_id in roles.items():
        if not is_stated or token_id in tokenizer.marker_ids.values():
            settings[role] = None if token_id is None else names[token_id]
    known = {token["content"] for token in spec["added_tokens"]}
    for key, value in list(settings.items()):
        if key.endswith("_token") and value:
            # A token that training did not match in text would be matched, if it were named here.
            settings[key] = hf_folder.token_text(value) if hf_folder.token_text(value) in known else None

    lists = [key for key in hf_classes.LISTS if isinstance(settings.get(key), list)]
    if others := [hf_folder.token_text(token) for key in lists for token in settings.pop(key)]:
        settings[hf_classes.LISTS[0]] = [name for name in dict.fromkeys(others) if name in known]
    if specials_are_text or "added_tokens_decoder" in settings:
        settings["added_tokens_decoder"] = {
            token["id"]: {key: value for key, value in token.items() if key != "id"} for token in spec["added_tokens"]
        }
    if "add_prefix_space" in (spec.get("pre_tokenizer") or {}):  # Version 4 lays this setting over the file's.
        settings["add_prefix_space"] = spec["pre_tokenizer"]["add_prefix_space"]
    return settings | {
        # The generic class follows tokenizer.json; a model's own class would rebuild parts of it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": specials_are_text,
        "clean_up_tokenization_spaces": False,
    }


def _kept_for_export(files: Mapping[str, bytes]) -> dict[str, bytes]:
    prefix = hugging_face.FOR_EXPORT
    return {name.removeprefix(prefix): content for name, content in files.items() if name.startswith(prefix)}


def _compare(converted: Tokenizer, tokenizer: PreparedTokenizer, is_export: bool) -> None:
    """In an export, only a text that spells out a special token may get other ids."""

    def differs(text: str) -> bool:
        return converted.encode([text])[0].tolist() != tokenizer.encode([text])[0].tolist()

    if is_export and differs(_PROBE):
        raise Refusal(
            f"No tokenizer.json gives the ids of this {tokenizer.kind} tokenizer for {_PROBE!r}.\n"
            "Convert it yourself, and set tokenizer_path to the result."
        )
    for marker in tokenizer.marker_ids:
        if is_export and differs(f"a{marker}b"):
            raise Refusal(
                f"No tokenizer.json gives the ids of training for the marker {marker}. To export the tokenizer without "
                "markers, add 'special_markers=[]'."
            )
    probes = [_PROBE, *(f"a{text}b" for text in (*tokenizer.marker_ids, *tokenizer.specials()))]
    if probe := next(filter(differs, probes), None):
        console.warn(f"The exported tokenizer gives other ids than training did for some text, such as {probe!r}.")
