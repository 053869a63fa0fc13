"""Chooses the tokenizer: the one that is named, the one kept with weights, or one trained on the corpus."""

import heapq
import json
import math
import os
from collections.abc import Iterator, Sequence

import xxhash

from MaxText import console, storage, tokenizer
from MaxText.data.corpus.cache import describe_corpus
from MaxText.data.corpus.corpus import Corpus, Position
from MaxText.errors import Refusal
from MaxText.pyconfig import Config
from MaxText.run import adapters
from MaxText.run.folder import RunFolder
from MaxText.run.inputs import chat_template
from MaxText.run.inputs.cache_folder import cache_root
from MaxText.run.source import ModelSource
from MaxText.store import trees
from MaxText.tokenizer import Tokenizer, hf_folder, hugging_face, sentence_piece
from MaxText.tokenizer.chat.template import DEFAULT, sources_in
from MaxText.tokenizer.prepared import PreparedTokenizer, TextRules

_EXCERPTS = 16  # Of a text that is longer than the budget.


def find_tokenizer(config: Config) -> PreparedTokenizer:
    """Returns the tokenizer that the keys name, or else the one that is kept with the loaded weights."""
    return _prepared(config, _with_template(config, _given(config) or tokenizer.load(config.tokenizer)))


def size_with_template(config: Config) -> int:
    """Returns the `vocab_size` that has room for the tokens of a default chat template, if the run needs one."""
    size = config.model.vocab_size
    found = _given(config) if config.chat.wants_template and size > 0 else None
    if found is None or found.vocab_size > size:
        return size
    return max(size, chat_template.for_training(config, found, room=math.inf).vocab_size)


def tokenizer_of_trained(config: Config) -> PreparedTokenizer:
    """Returns the tokenizer for inference and export.

    Weights may come with a tokenizer that has more tokens than they do, such as one for padding. Only a text that
    holds such a token is then at fault.
    """
    found = chat_template.with_named_template(config, _given(config) or tokenizer.load(config.tokenizer))
    is_own = config.tokenizer.tokenizer_path in ("", _weights_path(config)) or "tokenizer_path" not in config.given
    return PreparedTokenizer(found, config.tokenizer) if is_own else _prepared(config, found)


def tokenizer_for(config: Config, corpora: Sequence[Corpus]) -> PreparedTokenizer | None:
    """Returns the tokenizer for training on `corpora`.

    Token ids need none. Text gets one of its own, unless something else has fixed the ids already: a named tokenizer,
    a preset, loaded weights, or token ids in the same mixture.
    """
    if chat := chat_template.encoder_in(corpora):
        return chat.tokenizer
    if given := _given(config):
        return _prepared(config, _with_template(config, given))
    texts = [corpus for corpus in corpora if corpus.is_text]
    if not texts:
        return None
    if _weights_path(config) or config.run.model_name != "default" or len(texts) < len(corpora):
        return find_tokenizer(config)
    return _prepared(config, _kept_with_run(config) or _trained(config, texts))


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


def _weights_path(config: Config) -> str:
    return config.checkpoint.load_parameters_path or config.checkpoint.load_full_state_path


def _given(config: Config) -> Tokenizer | None:
    """Returns the tokenizer that the keys name, directly or through the weights, if they do."""
    found = _named_or_kept(config)
    if found is None:
        return None
    source = ModelSource.of(config)
    if source.lone_checkpoint and "tokenizer_path" not in config.given:
        _check_it_is_the_checkpoints(found, source, config)
    template = _template_of_adapter(config)
    if not template:
        return found
    return chat_template.with_named_template(config.replace(chat_template=template), found)


def _template_of_adapter(config: Config) -> str:
    """Returns a chat template that an adapter has without a tokenizer, unless the run or the user has chosen one."""
    adapter = adapters.named_in(config)
    if adapter is None or config.tokenizer.tokenizer_path == adapter.location:
        return ""
    if config.chat.chat_template or config.chat.chat_template_path:
        return ""
    if config.run.run_name and config.tokenizer.tokenizer_path == str(RunFolder.named(config.run).tokenizer):
        return ""
    file = adapter.file(hf_folder.TEMPLATE)
    files = {hf_folder.TEMPLATE: storage.read(file)} if file else {}
    return sources_in(files, adapter.json(hugging_face.SETTINGS[0]) or {}).get(DEFAULT, "")


def _check_it_is_the_checkpoints(found: Tokenizer, source: ModelSource, config: Config) -> None:
    """A checkpoint of an earlier release has no copy of its tokenizer, but it knows that one's digest."""
    trained_with = source.metadata.get("identity", {}).get("tokenizer_path")
    is_implied = config.tokenizer.tokenizer_path == source.keys.get("tokenizer_path") and not source.has_kept_tokenizer
    if is_implied and trained_with and trained_with != tokenizer.digest(found):
        raise Refusal(
            f"{source.path} was trained with another tokenizer than its keys name now. "
            "Set tokenizer_path to the tokenizer folder of its run."
        )


def _named_or_kept(config: Config) -> Tokenizer | None:
    keys = config.tokenizer
    source = ModelSource.of(config)
    is_its_own = not tokenizer.is_named(keys) or (source.run and _was_given_a_template(source.run, config))
    if is_its_own and (kept := source.kept_tokenizer()):
        if source.run:
            _check_it_was_not_replaced(source.run, source.path)
        return kept
    if not tokenizer.is_named(keys) and not keys.superset_tokenizers:
        return None
    if config.data.load_lingua_state_path:
        return tokenizer.load(keys, config.data.hf_access_token, alone=True)
    kept = None if "tokenizer_path" in config.checkpoint.allow_resume_changes else _kept_with_run(config)
    try:
        named = tokenizer.load(keys, config.data.hf_access_token)
    except Refusal:
        if kept and _began_without_side_files(config, kept):
            return kept
        raise
    differs = kept and tokenizer.digest(kept) != tokenizer.digest(named)
    return kept if kept and differs and _began_without_side_files(config, kept) else named


def _with_template(config: Config, found: Tokenizer) -> Tokenizer:
    return chat_template.for_training(config, found, config.model.vocab_size) if config.chat.wants_template else found


def _was_given_a_template(run: RunFolder, config: Config) -> bool:
    """Returns whether the keys name the tokenizer of which a run keeps the form for chat."""
    saved = run.readable_keys()
    keys = config.tokenizer
    is_same = (saved.get("tokenizer_path"), saved.get("tokenizer_type")) == (keys.tokenizer_path, keys.tokenizer_type)
    return is_same and (run.tokenizer / hugging_face.FOR_EXPORT / hf_folder.TEMPLATE).exists()


def _check_it_was_not_replaced(run: RunFolder, path: str) -> None:
    """A run keeps one tokenizer: that of its latest start."""
    own, newest = (run.metadata_at(each).get("identity", {}).get("tokenizer_path") for each in (path, str(run.path)))
    if own and newest and own != newest:
        raise Refusal(f"{run.path} has changed its tokenizer since {path}. Set tokenizer_path to the earlier one.")


def _began_without_side_files(config: Config, kept: Tokenizer) -> bool:
    """Returns whether a run's tokenizer is the named one as version 0.1.0 read it. If so, warns that it stays."""
    try:
        alone = tokenizer.load(config.tokenizer, config.data.hf_access_token, alone=True)
    except Refusal:
        return False
    if tokenizer.digest(alone) != tokenizer.digest(kept):
        return False
    console.warn_once(
        "This run began with its tokenizer's file alone, without such settings as added tokens, and keeps those ids. "
        "'allow_resume_changes=[tokenizer_path]' reads them, and starts the data afresh."
    )
    return True


def _kept_with_run(config: Config) -> Tokenizer | None:
    """Returns the run's own tokenizer once saved weights depend on it, whatever has happened to the corpus since."""
    if not config.run.run_name:
        return None
    run = RunFolder.named(config.run)
    return tokenizer.load_saved(run.tokenizer) if trees.has_steps(run.checkpoints) else None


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


def _prepared(config: Config, found: Tokenizer) -> PreparedTokenizer:
    if found.vocab_size > config.model.vocab_size:
        raise Refusal(
            f"The tokenizer has {found.vocab_size} tokens, but vocab_size={config.model.vocab_size}. "
            f"Set vocab_size={found.vocab_size} or more."
        )
    return PreparedTokenizer(found, config.tokenizer)
