"""The documents of `eval_sets`, and of each source's holdout."""

from collections.abc import Sequence

from MaxText import console
from MaxText.data.build.corpora import held_out, named_eval_corpus
from MaxText.data.build.spec import DataSpec
from MaxText.data.corpus.corpus import Corpus
from MaxText.data.corpus.sample import Sampled, sample
from MaxText.data.corpus.tokenize import Encoder
from MaxText.errors import Refusal
from MaxText.pyconfig.sections.evaluation import RESERVED_NAMES
from MaxText.tokenizer.prepared import PreparedTokenizer


def set_corpora(spec: DataSpec, training: Sequence[Corpus]) -> dict[str, Corpus]:
    """Returns the corpus of each set, by name. `training` has the corpora of all phases."""
    corpora = {}
    if spec.keys.eval_holdout_fraction:
        corpora = {corpus.name: held_out(spec, corpus) for corpus in training if corpus.name}
    for name in sorted(corpora.keys() & RESERVED_NAMES):
        console.warn(f"The holdout of {name} gets no loss of its own, since other metrics lie under eval/{name}/.")
        del corpora[name]
    for entry in spec.evaluated.sets:
        if entry.name in corpora:
            raise Refusal(f"eval_sets has the name {entry.name}, which a source's holdout has too. Choose another.")
        corpora[entry.name] = named_eval_corpus(spec, f"eval_sets' {entry.name}", entry.files)
    return corpora


def read_set(spec: DataSpec, corpus: Corpus, tokenizer: PreparedTokenizer | None, limit: int) -> list[Sampled]:
    """Returns a set's documents. A text starts with BOS wherever there is one, so that its first token is scored."""
    encoder = None
    if tokenizer and corpus.is_text:
        keys = spec.text.model_copy(update={"tokenizer_dropout": 0.0, "add_bos": tokenizer.bos_id is not None})
        encoder = Encoder(tokenizer, keys, spec.keys.data_shuffle_seed)
    documents = sample(corpus, encoder, limit, spec.length)
    if encoder and encoder.tokenizer.bos_id is None and encoder.tokenizer.eos_id is not None:
        documents = [sampled.after(encoder.tokenizer.eos_id) for sampled in documents]
    documents = [sampled for sampled in documents if sampled.targets]
    if not any(mask is None or mask[1:].any() for (_, mask), _ in documents):
        raise corpus.empty()
    return documents
