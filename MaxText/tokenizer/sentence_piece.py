"""SentencePiece models: using one, and training one."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import sentencepiece

from MaxText.errors import Refusal
from MaxText.tokenizer.protocol import Piece, decode_known

FILE = "tokenizer.model"
_SAMPLE_CHARS = 1000  # The trainer skips sentences over 4192 bytes.
# SentencePiece writes a space as U+2581, and so would read that character as one. A model that we train has it stand
# in as a non-character, which is escaped in turn. The order is that in which plain replacements would do the same.
ESCAPES = {"\ufdd1": "\ufdd11", "\ufdd0": "\ufdd10", "\u2581": "\ufdd0"}
ESCAPING_RULES = "escape_space_sign"  # The name of the normalizer of such a model.


class SentencePieceTokenizer:
    """A `Tokenizer` that the `sentencepiece` library runs."""

    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size: int = self._processor.vocab_size()
        self.bos_id: int | None = self._processor.bos_id() if self._processor.bos_id() >= 0 else None
        self.eos_id: int | None = self._processor.eos_id() if self._processor.eos_id() >= 0 else None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._processor.encode(text, return_type="numpy") for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return decode_known(self, ids, self._processor.decode)

    def files(self) -> dict[str, bytes]:
        return {FILE: self._model}

    def pieces(self) -> dict[int, Piece]:
        special = set(self.specials().values())
        named = self._processor.id_to_piece
        return {
            i: bytes.fromhex(named(i)[3:5]) if self._processor.is_byte(i) else named(i).replace("▁", " ")
            for i in range(self.vocab_size)
            if i not in special
        }

    def specials(self) -> dict[str, int]:
        model = self._processor
        return {model.id_to_piece(i): i for i in range(self.vocab_size) if model.is_control(i) or model.is_unknown(i)}


def train(texts: Iterable[str], vocab_size: int, max_chars: int, specials: Sequence[str] = ()) -> bytes:
    """Returns a BPE model of at most `vocab_size` pieces. It gives back any text exactly, white space included."""
    samples = list(_samples(texts, max_chars))  # First, so that a reader's error is not taken for the trainer's.
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(samples),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            split_digits=True,
            control_symbols=[name for name in dict.fromkeys(specials) if name not in ("<unk>", "<s>", "</s>")],
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2].strip() or "the corpus has no text"
        raise Refusal(f"No tokenizer of vocab_size={vocab_size} can be trained on this corpus: {cause}") from None
    return _with_escapes(model.getvalue())


def parse(model: bytes) -> Any:
    """Returns the message in a tokenizer.model."""
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2
    return messages.ModelProto.FromString(model)


def _with_escapes(model: bytes) -> bytes:
    """The rules go into the file, so that any program that runs it with the library follows them."""
    proto = parse(model)
    rules = list(ESCAPES.items())
    inverse = [(escaped, plain) for plain, escaped in rules]
    for spec, mapping in ((proto.normalizer_spec, rules), (proto.denormalizer_spec, inverse)):
        normalizer = sentencepiece.SentencePieceNormalizer(
            norm_map=mapping,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            escape_whitespaces=mapping is rules,
        )
        spec.ParseFromString(normalizer.serialized_normalizer_spec())
        spec.name = ESCAPING_RULES
    return proto.SerializeToString()


def _samples(texts: Iterable[str], budget: int) -> Iterator[str]:
    for text in texts:
        kept = text[:budget]
        yield from (kept[start : start + _SAMPLE_CHARS] for start in range(0, len(kept), _SAMPLE_CHARS))
        budget -= len(kept)
        if not budget:
            return
