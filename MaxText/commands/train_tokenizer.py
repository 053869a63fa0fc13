"""Train a SentencePiece model of vocab_size pieces on the training data, and write it to tokenizer_path.

maxloom train_tokenizer grain_train_files='corpus/*.txt' vocab_size=8192 tokenizer_path=my.model
"""

from MaxText import console, storage
from MaxText.data.build.corpora import train_corpora
from MaxText.data.build.spec import DataSpec
from MaxText.data.build.tokenizer import train_model
from MaxText.errors import Refusal
from MaxText.pyconfig import Request, load
from MaxText.tokenizer.sentence_piece import SentencePieceTokenizer

MAIN_KEYS = ("grain_train_files", "vocab_size", "tokenizer_path", "max_corpus_chars")


def run(request: Request) -> None:
    config = load(request)
    if not config.tokenizer.tokenizer_path or config.tokenizer.tokenizer_type not in ("auto", "sentencepiece"):
        raise Refusal(
            "train_tokenizer writes a SentencePiece model. Set tokenizer_path, and leave tokenizer_type unset."
        )
    path = storage.locate(config.tokenizer.tokenizer_path)
    if path.is_dir() or storage.read(path):
        raise Refusal(f"{path} exists, and runs may depend on it. Remove it, or choose another tokenizer_path.")
    [spec] = DataSpec.of_phases([config])
    texts = [corpus for corpus in train_corpora(spec) if corpus.is_text]
    if not texts:
        raise Refusal("train_tokenizer needs text, but the training data holds token ids. Name the text instead.")
    model = train_model(spec, texts)
    try:
        storage.write(path, model)
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {storage.reason(error)}. Choose another tokenizer_path.") from None
    console.say(f"Wrote a tokenizer of {SentencePieceTokenizer(model).vocab_size} pieces to {path}")
