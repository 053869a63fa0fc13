"""Chooses the tokenizer: the one that is named, the one kept with weights, or one trained on the corpus."""

import heapq
import json
import os
from collections.abc import Iterator, Sequence

import xxhash

from MaxText import console, tokenizer
from MaxText.data.corpus.cache import describe_corpus
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.corpora import cache_root
from MaxText.tokenizer import Tokenizer, sentence_piece
from MaxText.tokenizer.prepared import PreparedTokenizer, TextRules

_EXCERPTS = 16  # Of a text that is longer than the budget.


def find_tokenizer(config: Config) -> PreparedTokenizer:
    """The one that the keys name, else the one kept with the loaded weights."""
    return _fitted(config, _given(config) or tokenizer.load(config.tokenizer))


def tokenizer_for(config: Config, corpora: Sequence[Corpus]) -> PreparedTokenizer | None:
    """For training on `corpora`. Token ids need none; text with no tokenizer, preset or weights gets its own."""
    texts = [corpus for corpus in corpora if corpus.is_text]
    found = _given(config)
    if not found and texts:
        weights = config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
        if weights or config.run.model_name != "default" or len(texts) < len(corpora):
            return find_tokenizer(config)
        found = _kept_with_run(config) or _trained(config, texts)
    return _fitted(config, found) if found else None


def train_model(config: Config, corpora: Sequence[Corpus]) -> bytes:
    """A SentencePiece model of text from all over the corpora, by their weights, as training will prepare it."""
    keys, rules = config.tokenizer, TextRules(config.tokenizer)

    def sample(corpus: Corpus) -> Iterator[tuple[float, str]]:
        taken = 0
        for entry in corpus.entries(Position(), 1, 0):
            text = str(entry.content)
            if len(text) > keys.max_corpus_chars:
                size = keys.max_corpus_chars // _EXCERPTS + 1
                text = "".join(text[start : start + size] for start in range(0, len(text), len(text) // _EXCERPTS + 1))
            yield taken / corpus.weight, text
            taken += len(text)

    texts = (part for _, text in heapq.merge(*map(sample, corpora)) for part in rules.split(text)[::2])
    return sentence_piece.train(texts, config.model.vocab_size, keys.max_corpus_chars, list(rules.markers.values()))


def _given(config: Config) -> Tokenizer | None:
    keys, weights = config.tokenizer, config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path
    run = RunFolder.holding(weights) if weights and not tokenizer.is_named(keys) else None
    if run and (kept := tokenizer.load_saved(run.tokenizer)):
        return kept
    named = tokenizer.is_named(keys) or keys.superset_tokenizers
    return tokenizer.load(keys, config.data.hf_access_token) if named else None


def _kept_with_run(config: Config) -> Tokenizer | None:
    """Weights that were saved depend on it, whatever has happened to the corpus since."""
    run = RunFolder.named(config.run) if config.run.run_name else None
    if run and run.checkpoints.exists() and any(step.name.isdigit() for step in run.checkpoints.iterdir()):
        return tokenizer.load_saved(run.tokenizer)
    return None


def _trained(config: Config, corpora: Sequence[Corpus]) -> Tokenizer:
    """Kept beside the token cache too, so that `pretokenize`, `inspect_data` and `train` share one."""
    options = config.tokenizer.model_dump(mode="json", include={"lowercase", "special_markers", "max_corpus_chars"})
    inputs = [options, config.model.vocab_size, [(describe_corpus(corpus), corpus.weight) for corpus in corpora]]
    path = (
        cache_root(config) / f"tokenizer-{xxhash.xxh3_128_hexdigest(json.dumps(inputs, sort_keys=True).encode())}.model"
    )
    if not path.exists() or config.data.rebuild_token_cache:
        console.say(
            f"tokenizer: none is named, so one is trained on the corpus, for vocab_size={config.model.vocab_size}"
        )
        model, draft = train_model(config, corpora), path.with_suffix(f".{os.urandom(8).hex()}")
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


def _fitted(config: Config, found: Tokenizer) -> PreparedTokenizer:
    if found.vocab_size > config.model.vocab_size:
        raise Refusal(
            f"The tokenizer has {found.vocab_size} tokens, but vocab_size={config.model.vocab_size}. "
            f"Set vocab_size={found.vocab_size} or more."
        )
    return PreparedTokenizer(found, config.tokenizer)
