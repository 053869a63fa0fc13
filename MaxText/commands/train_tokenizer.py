"""Train a SentencePiece model of vocab_size pieces on the training data, and write it to tokenizer_path.

maxloom train_tokenizer grain_train_files='corpus/*.txt' vocab_size=8192 tokenizer_path=my.model
"""

from etils import epath

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig import Request, load
from MaxText.run.feeding import read_texts
from MaxText.tokenizer import sentence_piece


def run(request: Request) -> None:
    config = load(request)
    if not (config.tokenizer.tokenizer_path and config.data.grain_train_files):
        raise Refusal("train_tokenizer needs grain_train_files to read, and tokenizer_path to write.")
    path = epath.Path(config.tokenizer.tokenizer_path)
    if path.exists():
        raise Refusal(f"{path} exists, and runs may depend on it. Remove it, or choose another tokenizer_path.")
    model = sentence_piece.train(
        read_texts(config, "train"), config.model.vocab_size, config.tokenizer.max_corpus_chars
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model)
    console.say(f"Wrote a tokenizer of {sentence_piece.SentencePieceTokenizer(model).vocab_size} pieces to {path}")
