"""Reads the tokenizer files of a Hugging Face folder together, as `AutoTokenizer` does."""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any

from MaxText.errors import Refusal
from MaxText.tokenizer import hf_classes, hf_json, hugging_face, sentence_piece, tik_token
from MaxText.tokenizer.hf_json import Json
from MaxText.tokenizer.hugging_face import FILE, MODEL_CONFIG, HuggingFaceTokenizer

VOCABULARY = "vocab.json"
MERGES = "merges.txt"
TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"  # A folder of NAME.jinja.
_CONFIG, _SPECIALS = hugging_face.SETTINGS
_ADDED = "added_tokens.json"
SIDE_FILES = (_CONFIG, _SPECIALS, _ADDED, MODEL_CONFIG, TEMPLATE)

# In the order in which `transformers` gives ids to those that are new.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


class Folder:
    """The files of one tokenizer, by name. A tokenizer.json decides how text is split; the side files add tokens."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self.has_json = FILE in files

    @functools.cached_property
    def class_name(self) -> str:
        """The class of `transformers` that opens the folder."""
        is_byte_level = '"ByteLevel"' in json.dumps([self._spec.get(part) for part in ("pre_tokenizer", "decoder")])
        return hf_classes.chosen(self._json(_CONFIG), self._json(MODEL_CONFIG), is_byte_level)

    @functools.cached_property
    def settings(self) -> Json:
        """tokenizer_config.json, with what the class and the other files fill in."""
        stated = self._json(_CONFIG)
        usual = hf_classes.DEFAULTS.get(self.class_name, {})
        if not usual and not self.has_json and sentence_piece.FILE in self._files:
            usual = hf_classes.roles_in_sentencepiece(self._files[sentence_piece.FILE])
        if padding := self._spec.get("padding"):
            usual = {"pad_token": padding["pad_token"], "padding_side": padding["direction"].lower()} | usual
        # Once tokenizer_config.json lists the added tokens, the two older files are not read.
        return usual | stated | ({} if "added_tokens_decoder" in stated else self._json(_SPECIALS))

    @property
    def may_want_bos(self) -> bool:
        """Whether the settings ask for a BOS, or leave it open for a SentencePiece model, which usually has one."""
        is_usual = sentence_piece.FILE in self._files and not self.has_json
        return bool(self.settings.get("add_bos_token", is_usual) and self.settings.get("bos_token"))

    @property
    def declines_bos(self) -> bool:
        """Whether no BOS is added, and the settings say that there is none, or that none is to be added."""
        is_stated = self.settings.get("bos_token", "") is None or self.settings.get("add_bos_token") is False
        return is_stated and not self.tokens_around_text()[0]

    def tokens_around_text(self) -> tuple[int, int]:
        """Returns how many special tokens `transformers` puts before a text, and how many after it."""
        if not self.has_json:
            bos, eos = (self.settings.get(f"add_{role}") and self.settings.get(role) for role in _ROLES[:2])
            return int(bool(bos)), int(bool(eos))
        if self.class_name == hf_classes.GPT_NEOX:  # It drops the file's post-processor.
            return 0, 0
        before, after = hf_json.ids_around_text(self._spec.get("post_processor"))
        return len(before), len(after)

    def tokenizer(self) -> HuggingFaceTokenizer:
        """Returns the tokenizer. Files to which the others add nothing stay as they are, and so does their digest."""
        spec = self._own_spec()
        spec = spec | self._added_tokens(spec)
        ids = hf_json.vocabulary(spec) | {token["content"]: token["id"] for token in spec.get("added_tokens") or ()}
        roles = {role: token_text(self.settings[role]) for role in _ROLES[:2] if self.settings.get(role)}
        if not self.has_json:
            added = {role: {name: ids[name]} for role, name in roles.items() if self.settings.get(f"add_{role}")}
            spec["post_processor"] = hf_json.template(added.get("bos_token", {}), added.get("eos_token", {}))
        before, _ = hf_json.ids_around_text(spec.get("post_processor"))
        if len(before) == 1:  # Whatever starts each text serves as BOS.
            roles["bos_token"] = next(name for name, token_id in ids.items() if token_id == before[0])

        files = dict(self._files) | self._for_export()
        if spec != self._spec:
            files[FILE] = json.dumps({"version": "1.0"} | spec).encode()
        if self.settings.get("split_special_tokens"):
            files[hugging_face.SPECIALS_ARE_TEXT] = b""
        found = HuggingFaceTokenizer(files)
        found_ids = {"bos_token": found.bos_id, "eos_token": found.eos_id}
        if all(found_ids[role] == ids[name] for role, name in roles.items()):
            return found
        return HuggingFaceTokenizer(files | {_CONFIG: json.dumps(self._json(_CONFIG) | roles, indent=2).encode()})

    @functools.cached_property
    def _spec(self) -> Json:
        """The content of tokenizer.json. Empty if there is none."""
        return self._json(FILE)

    def _json(self, name: str) -> Json:
        try:
            content = json.loads(self._files.get(name, b"{}"))
        except ValueError as error:
            raise Refusal(f"The tokenizer's {name} is not valid JSON: {error}. Fetch it again.") from None
        if not isinstance(content, dict):
            raise Refusal(f"The tokenizer's {name} should hold a JSON object. Fetch it again.")
        return content

    def _own_spec(self) -> Json:
        """Returns the tokenizer.json that the class makes of the tokenizer's own files."""
        if self.has_json:
            return hf_classes.from_json(self.class_name, self.settings, self._spec)
        if sentence_piece.FILE in self._files:
            return hf_classes.from_sentencepiece(self.class_name, self.settings, self._files[sentence_piece.FILE])
        if tik_token.FILE in self._files:
            return hf_json.from_ranks(tik_token.TiktokenTokenizer(self._files), tik_token.LLAMA3_PATTERN)
        if MERGES not in self._files:
            raise Refusal(f"The tokenizer has a {VOCABULARY}, but no {MERGES}. Fetch that too.")
        merges = self._files[MERGES].decode("utf-8-sig")
        return hf_classes.from_vocabulary(self.class_name, self.settings, self._json(VOCABULARY), merges)

    def _added_tokens(self, spec: Json) -> Json:
        """Returns the part `added_tokens` with those of all files, or nothing if they are the spec's own.

        As in `transformers`, a new token gets the next free id, in the order of the ids that the files state.
        """
        own = {token["content"]: token for token in spec.get("added_tokens") or ()}
        ids = hf_json.vocabulary(spec) | {name: token["id"] for name, token in own.items()}
        free_id = max(ids.values()) + 1
        named = [_special(token) for token in special_tokens(self.settings)]
        listed = self._listed({token["content"] for token in named}, own)
        listed_names = {token["content"] for token in listed}
        unlisted = [token for token in named if token["content"] not in listed_names | own.keys()]
        has_space_put_in_front = not self.has_json and spec.get("normalizer") and sentence_piece.FILE in self._files

        merged = dict(own)
        for token in listed + unlisted:
            name = token["content"]
            if name not in ids:
                ids[name] = free_id
                free_id += 1
            merged[name] = {"id": ids[name]} | token
            if has_space_put_in_front:  # Normalized, the token would match only after a space.
                merged[name]["normalized"] = False
        return {} if merged == own else {"added_tokens": sorted(merged.values(), key=lambda token: token["id"])}

    def _listed(self, special_names: set[str], own: Mapping[str, Json]) -> list[Json]:
        """Returns the added tokens that the side files list, in the order of their ids."""
        if "added_tokens_decoder" in self.settings:
            by_id = {
                int(i): hf_json.added_token(**{"special": False} | token)
                for i, token in self.settings["added_tokens_decoder"].items()
            }
        else:  # This file has no flags, so those in tokenizer.json stand.
            new = {name: i for name, i in self._json(_ADDED).items() if name not in own}
            by_id = {i: hf_json.added_token(name, name in special_names) for name, i in new.items()}
        if tik_token.FILE in self._files and by_id:  # Beside a file of ranks, a gap between the ids is filled.
            first = len(self._files[tik_token.FILE].split()) // 2
            gaps = [i for i in range(first, max(by_id)) if i not in by_id]
            by_id |= {i: hf_json.added_token(f"<|reserved_token_{i}|>", special=True) for i in gaps}
        return [by_id[i] for i in sorted(by_id)]

    def _for_export(self) -> dict[str, bytes]:
        """Returns what changes no id, but is to be written back: the settings, and the chat templates."""
        kept = {name: content for name, content in self._files.items() if name.endswith(".jinja")}
        kept[_CONFIG] = json.dumps(self.settings, indent=2).encode()
        return {hugging_face.FOR_EXPORT + name: content for name, content in kept.items()}


def special_tokens(settings: Json) -> Iterator[Any]:
    """Yields each special token that the settings name, as text or as an object with flags."""
    others = [key for key in settings if key.endswith("_token") and key not in _ROLES]
    yield from (settings[key] for key in (*_ROLES, *others) if settings.get(key) and settings[key] is not True)
    for key in hf_classes.LISTS:
        tokens = settings.get(key) or []
        yield from tokens.values() if isinstance(tokens, dict) else tokens


def token_text(token: Any) -> str:
    """Returns the text of a token that a setting names."""
    return token["content"] if isinstance(token, dict) else token


def _special(token: Any) -> Json:
    flags: Json = {"content": token} if isinstance(token, str) else dict(token)
    flags["special"] = True
    return hf_json.added_token(**flags)
