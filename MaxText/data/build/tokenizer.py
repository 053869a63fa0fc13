"""Chooses the tokenizer of the training data, and trains one on the corpus if nothing else gives one."""

import heapq
import json
import os
from collections.abc import Iterator, Sequence

import xxhash

from MaxText import console
from MaxText.data.build.cache_folder import cache_root
from MaxText.data.corpus.cache import describe_corpus
from MaxText.data.corpus.corpus import Corpus, Position, chat_encoder_in
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.store.tokenizers import find_tokenizer, given_tokenizer, kept_with_run, prepared
from MaxText.tokenizer import Tokenizer, sentence_piece
from MaxText.tokenizer.prepared import PreparedTokenizer, TextRules

_EXCERPTS = 16  # Of a text that is longer than the budget.


def tokenizer_for(config: Config, corpora: Sequence[Corpus]) -> PreparedTokenizer | None:
    """Returns the tokenizer for training on `corpora`.

    Token ids need none. Text gets one of its own, unless something else has fixed the ids already: a named tokenizer,
    a preset, loaded weights, or token ids in the same mixture.
    """
    if chat := chat_encoder_in(corpora):
        return chat.tokenizer
    if given_tokenizer(config):
        return find_tokenizer(config)
    texts = [corpus for corpus in corpora if corpus.is_text]
    if not texts:
        return None
    if config.checkpoint.weights_path or config.run.model_name != "default" or len(texts) < len(corpora):
        return find_tokenizer(config)
    return prepared(config, kept_with_run(config) or _trained(config, texts))


def train_model(config: Config, corpora: Sequence[Corpus]) -> bytes:
    """Returns a SentencePiece model of text from all over the corpora, by weight, as training will prepare it."""
    budget = config.tokenizer.max_corpus_chars
    rules = TextRules(config.tokenizer)
    mixed = heapq.merge(*(_weighted_texts(corpus, budget) for corpus in corpora))
    texts = (plain for _, text in mixed for plain in rules.split(text)[::2])
    return sentence_piece.train(texts, config.model.vocab_size, budget, list(rules.markers.values()))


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


def _trained(config: Config, corpora: Sequence[Corpus]) -> Tokenizer:
    """Trains a tokenizer. It is kept beside the token cache, for `pretokenize`, `inspect_data` and `train` alike."""
    vocab_size = config.model.vocab_size
    options = config.tokenizer.model_dump(mode="json", include={"lowercase", "special_markers", "max_corpus_chars"})
    inputs = [options, vocab_size, [(describe_corpus(corpus), corpus.weight) for corpus in corpora]]
    digest = xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())
    path = cache_root(config) / f"tokenizer-{digest}.model"
    if not path.exists() or config.data.rebuild_token_cache:
        console.say(f"tokenizer: none is named, so one is trained on the corpus, for vocab_size={vocab_size}")
        model = train_model(config, corpora)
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
