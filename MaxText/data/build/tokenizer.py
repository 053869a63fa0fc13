"""Chooses the tokenizer of the training data, and trains one on the corpus if nothing else gives one."""

import heapq
import json
import os
from collections.abc import Iterator, Sequence

import xxhash

from MaxText import console
from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.cache import describe_corpus
from MaxText.data.corpus.corpus import Corpus, Position, chat_encoder_in
from MaxText.data.corpus.fill_in_middle import SENTINELS
from MaxText.errors import Refusal
from MaxText.tokenizer import Tokenizer, sentence_piece
from MaxText.tokenizer.prepared import PreparedTokenizer, TextRules

_EXCERPTS = 16  # Of a text that is longer than the budget.


def tokenizer_for(spec: DataSpec, corpora: Sequence[Corpus]) -> PreparedTokenizer | None:
    """Returns the tokenizer for training on `corpora`.

    Token ids need none. Text gets one of its own, unless something else has fixed the ids already: a named tokenizer,
    a preset, loaded weights, or token ids in the same mixture.
    """
    if chat := chat_encoder_in(corpora):
        return chat.tokenizer
    choice = spec.tokenizer_choice
    if choice.is_given:
        return choice.found
    texts = [corpus for corpus in corpora if corpus.is_text]
    if not texts:
        return None
    if choice.are_ids_fixed or len(texts) < len(corpora):
        return choice.found
    return choice.kept_or(lambda: _trained(spec, texts))


def train_model(spec: DataSpec, corpora: Sequence[Corpus]) -> bytes:
    """Returns a SentencePiece model of text from all over the corpora, by weight, as training will prepare it."""
    budget = spec.text.max_corpus_chars
    rules = TextRules(spec.text)
    mixed = heapq.merge(*(_weighted_texts(corpus, budget) for corpus in corpora))
    texts = (plain for _, text in mixed for plain in rules.split(text)[::2])
    specials = list(rules.markers.values())
    if any(corpus.fim_rate for corpus in corpora):
        specials += SENTINELS[0]
    return sentence_piece.train(texts, spec.vocab_size, budget, specials)


def _weighted_texts(corpus: Corpus, budget: int) -> Iterator[tuple[float, str]]:
    """Yields the corpus's texts in a shuffled order, each after the time at which it is due in a mixture."""
    chars = 0
    for entry in corpus.entries(Position(), epochs=1, seed=0):
        text = str(entry.content)
        if len(text) > budget:
            size = budget // _EXCERPTS + 1
            starts = range(0, len(text), len(text) // _EXCERPTS + 1)
            text = "".join(text[start : start + size] for start in starts)
        yield chars / corpus.weight, text
        chars += len(text)


def _trained(spec: DataSpec, corpora: Sequence[Corpus]) -> Tokenizer:
    """Trains a tokenizer. It is kept beside the token cache, for `pretokenize`, `inspect_data` and `train` alike."""
    vocab_size = spec.vocab_size
    options = spec.text.model_dump(mode="json", include={"lowercase", "special_markers", "max_corpus_chars"})
    inputs = [options, vocab_size, [(describe_corpus(corpus), corpus.weight) for corpus in corpora]]
    if any(corpus.fim_rate for corpus in corpora):
        inputs.append(SENTINELS[0])
    digest = xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())
    path = spec.cache_root / f"tokenizer-{digest}.model"
    if not path.exists() or spec.keys.rebuild_token_cache:
        console.say(f"tokenizer: none is named, so one is trained on the corpus, for vocab_size={vocab_size}")
        model = train_model(spec, corpora)
        draft = path.with_suffix(f".{os.urandom(8).hex()}")  # Several hosts may write at once.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(model)
            draft.replace(path)
        except OSError as error:
            raise Refusal(f"{path.parent} cannot be written: {error.strerror}. Set token_cache_dir.") from None
    trained = sentence_piece.SentencePieceTokenizer(path.read_bytes())
    console.say(
        f"tokenizer: {trained.vocab_size} pieces, trained on the corpus; a run keeps it in its tokenizer folder"
    )
    return trained
