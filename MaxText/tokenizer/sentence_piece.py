"""SentencePiece models: using one, and training one."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import sentencepiece

from MaxText.errors import Refusal

FILE = "tokenizer.model"
_SAMPLE_CHARS = 1000  # The trainer skips sentences over 4192 bytes.


class SentencePieceTokenizer:
    kind = "sentencepiece"

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size: int = self._processor.vocab_size()
        self.bos_id: int | None = self._processor.bos_id() if self._processor.bos_id() >= 0 else None
        self.eos_id: int | None = self._processor.eos_id() if self._processor.eos_id() >= 0 else None

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(self._processor.encode(text), np.int32) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return "".join(
            self._processor.decode([int(i) for i in run]) if known else "".join(f"<{i}>" for i in run)
            for known, run in itertools.groupby(ids, lambda i: i < self.vocab_size)
        )

    def files(self) -> dict[str, bytes]:
        return {FILE: self._model}


def train(texts: Iterable[str], vocab_size: int, max_chars: int) -> bytes:
    """A BPE model of at most `vocab_size` pieces. It gives back any text exactly, white space included."""
    samples, model = list(_samples(texts, max_chars)), io.BytesIO()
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
            minloglevel=2,
        )
    except RuntimeError as error:
        cause = str(error).rpartition("] ")[2].strip() or "the corpus has no text"
        raise Refusal(f"No tokenizer of vocab_size={vocab_size} can be trained on this corpus: {cause}") from None
    return model.getvalue()


def _samples(texts: Iterable[str], budget: int) -> Iterator[str]:
    for text in texts:
        kept = text[:budget]
        yield from (kept[start : start + _SAMPLE_CHARS] for start in range(0, len(kept), _SAMPLE_CHARS))
        budget -= len(kept)
        if not budget:
            return
