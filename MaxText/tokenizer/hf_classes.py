"""The tokenizer classes of `transformers`: which one opens a folder, and what it makes of a bare vocabulary."""

from MaxText.errors import Refusal
from MaxText.tokenizer import hf_json, sentence_piece
from MaxText.tokenizer.hf_json import Json

GENERIC = "TokenizersBackend"  # It follows the files, and has no settings of its own.
GPT_NEOX = "GPTNeoXTokenizer"
_GPT2 = "GPT2Tokenizer"
_QWEN2 = "Qwen2Tokenizer"
_LLAMA = "LlamaTokenizer"
_GEMMA = "GemmaTokenizer"

BYTE_LEVEL = (_GPT2, GPT_NEOX, _QWEN2)
SENTENCEPIECE = (_LLAMA, _GEMMA, GENERIC)
# The setting that lists further special tokens, as versions 4 and 5 call it.
LISTS = ("additional_special_tokens", "extra_special_tokens")

_END = "<|endoftext|>"
# The settings that a class takes where tokenizer_config.json has none.
DEFAULTS: dict[str, Json] = {
    _GPT2: {"bos_token": _END, "eos_token": _END, "unk_token": _END},
    GPT_NEOX: {"bos_token": _END, "eos_token": _END, "unk_token": _END, "pad_token": "<|padding|>"},
    _QWEN2: {"eos_token": _END, "unk_token": _END, "pad_token": _END},
    _LLAMA: {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "padding_side": "left"},
    _GEMMA: {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")} | {"padding_side": "left"},
}
_BY_MODEL_TYPE = {"gpt2": _GPT2, "gpt_neox": GPT_NEOX, "qwen2": _QWEN2, "qwen3": _QWEN2}
_BY_MODEL_TYPE |= {"gemma": _GEMMA, "gemma2": _GEMMA}
_ALWAYS_GENERIC = ("mistral", "mixtral")  # Model types for which the class in the folder is not heeded.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def chosen(settings: Json, model_config: Json, is_byte_level: bool) -> str:
    """Returns the class that `AutoTokenizer` takes, given tokenizer_config.json and config.json."""
    model_type = model_config.get("model_type", "")
    stated = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    name = stated.removesuffix("Fast") or _BY_MODEL_TYPE.get(model_type, GENERIC)
    is_misnamed = name == _LLAMA and is_byte_level  # As in DeepSeek's folders.
    if model_type in _ALWAYS_GENERIC or name == "PreTrainedTokenizer" or is_misnamed:
        return GENERIC
    return name


def from_vocabulary(name: str, settings: Json, tokens: dict[str, int], merges: str) -> Json:
    """Returns the tokenizer.json that a class makes of vocab.json and the text of merges.txt."""
    if name not in BYTE_LEVEL:
        raise Refusal(
            f"vocab.json does not say how text is split, and tokenizer_class={name} is none of "
            f"{', '.join(BYTE_LEVEL)}.\nName one of those in tokenizer_config.json, or add a tokenizer.json."
        )
    pairs = [line.split(" ") for line in merges.splitlines() if line and not line.startswith("#version")]
    add_prefix_space = bool(settings.get("add_prefix_space"))
    to_bytes = hf_json.byte_level(name != _QWEN2, add_prefix_space)
    splits = [hf_json.split(_QWEN2_WORDS), to_bytes]
    return {
        "normalizer": None if name == _GPT2 else {"type": "NFC"},
        "pre_tokenizer": hf_json.pre_tokenizers(splits) if name == _QWEN2 else to_bytes,
        "model": {"type": "BPE", "vocab": tokens, "merges": pairs},
        "decoder": hf_json.byte_level(use_regex=True),
    }


def from_sentencepiece(name: str, settings: Json, content: bytes) -> Json:
    """Returns the tokenizer.json that a class makes of a SentencePiece model."""
    proto = sentence_piece.parse(content)
    pieces = list(enumerate(proto.pieces))
    matched = [(i, piece) for i, piece in pieces if piece.type == piece.CONTROL]
    if name in (_LLAMA, _GEMMA):  # These leave out the model's own normalization.
        matched += [(i, piece) for i, piece in pieces if piece.type == piece.USER_DEFINED]
        spec = _spaces(name, settings) | {"model": hf_json.sentencepiece_model(proto)}
    else:
        spec = hf_json.from_sentencepiece(proto, space_after_added_tokens=settings.get("legacy", True))
        _rename_placeholders(spec, settings)
    if any(settings.get(key) and isinstance(settings[key], list) for key in LISTS):
        return spec  # A list of special tokens in the settings takes the place of the model's own.

    names = {i: token for token, i in hf_json.vocabulary(spec).items()}
    added_tokens = [
        {"id": i} | hf_json.added_token(names[i], piece.type == piece.CONTROL, normalized=False) for i, piece in matched
    ]
    return spec | {"added_tokens": added_tokens}


def from_json(name: str, settings: Json, spec: Json) -> Json:
    """Returns a tokenizer.json with the settings that beat it: those that say where a space is put before text."""
    pre_tokenizer = spec.get("pre_tokenizer") or {}
    if name in BYTE_LEVEL and pre_tokenizer.get("type") == "ByteLevel":
        return spec | {"pre_tokenizer": pre_tokenizer | {"add_prefix_space": bool(settings.get("add_prefix_space"))}}
    normalizer = spec.get("normalizer") or {}
    steps = [step.get("type") for step in (*normalizer.get("normalizers", [normalizer]), pre_tokenizer)]
    writes_spaces_alone = any(steps) and set(steps) <= {None, "Prepend", "Replace", "Metaspace"}
    if name != _LLAMA or not writes_spaces_alone:
        return spec
    spaces = _spaces(name, settings)
    return spec if not normalizer and pre_tokenizer == spaces["pre_tokenizer"] else spec | spaces


def roles_in_sentencepiece(content: bytes) -> Json:
    """Returns the special tokens that the generic class takes from a SentencePiece model, by their settings."""
    trainer = sentence_piece.parse(content).trainer_spec
    roles = [role for role in ("bos", "eos", "unk") if getattr(trainer, f"{role}_id") >= 0]
    return {f"{role}_token": getattr(trainer, f"{role}_piece") for role in roles}


def _spaces(name: str, settings: Json) -> Json:
    """Returns the parts with which Llama's and Gemma's classes write spaces, and read them back."""
    adds_space = name == _LLAMA and settings.get("add_prefix_space") is not False
    where = "always" if settings.get("legacy") else "first"  # `always` is also after each added token.
    return {
        "normalizer": None,
        "pre_tokenizer": hf_json.metaspace(where if adds_space else "never"),
        "decoder": hf_json.sentencepiece_decoder(adds_space),
    }


def _rename_placeholders(spec: Json, settings: Json) -> None:
    """The generic class lets an added token take the place of the piece that has its id."""
    tokens = hf_json.vocabulary(spec)
    for token_id, token in (settings.get("added_tokens_decoder") or {}).items():
        if int(token_id) < len(tokens) and token["content"] not in tokens:
            hf_json.rename(spec, int(token_id), token["content"])
