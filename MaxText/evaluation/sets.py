"""The loss and the bits per byte of a named set. Each document is scored by itself, whatever its length."""

import math
from collections.abc import Sequence

import numpy as np
import xxhash

from MaxText.data.corpus.sample import Sampled
from MaxText.evaluation.progress import EvalProgress
from MaxText.evaluation.scoring import Query, Scorer
from MaxText.model.weights import Tree
from MaxText.tokenizer import Tokenizer


class DocumentSet:
    """Documents to evaluate on. Without a tokenizer their bytes are unknown, so there is only a loss."""

    def __init__(self, name: str, documents: Sequence[Sampled], tokenizer: Tokenizer | None) -> None:
        self.name = name
        self._queries = [Query(sampled.document.tokens, 1) for sampled in documents]
        marks = [token for token in (tokenizer.bos_id, tokenizer.eos_id) if token is not None] if tokenizer else []
        has_loss = []
        is_text = []  # BOS and EOS have no bytes, so bits per byte leaves them out.
        self._bytes = 0
        for (tokens, loss_mask), text_bytes in documents:
            has_loss.append(np.ones(len(tokens) - 1, bool) if loss_mask is None else loss_mask[1:])
            is_text.append(has_loss[-1] & ~np.isin(tokens[1:], marks))
            if text_bytes is None and tokenizer:
                text_bytes = len(tokenizer.decode(tokens[1:][is_text[-1]].tolist()).encode())
            self._bytes += text_bytes or 0
        self._has_loss = np.concatenate(has_loss)
        self._is_text = np.concatenate(is_text)
        self.digest = xxhash.xxh3_64_hexdigest(np.concatenate([query.tokens for query in self._queries]).tobytes())

    def metrics(self, scorer: Scorer, params: Tree, progress: EvalProgress) -> dict[str, float]:
        nats = self._nats(scorer, params, progress)
        metrics = {"loss": nats[self._has_loss].mean(), "total_weights": self._has_loss.sum()}
        if self._bytes:
            metrics["bits_per_byte"] = nats[self._is_text].sum() / math.log(2) / self._bytes
        return {f"eval/{self.name}/{name}": float(value) for name, value in metrics.items()}

    def by_document(self, scorer: Scorer, params: Tree, progress: EvalProgress) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each document's losses: of the targets that count for the loss, and for bits per byte."""
        ends = np.cumsum([len(query.tokens) - 1 for query in self._queries[:-1]], dtype=np.int64)
        parts = (
            np.split(whole, ends) for whole in (self._nats(scorer, params, progress), self._has_loss, self._is_text)
        )
        return [(nats[has_loss], nats[is_text]) for nats, has_loss, is_text in zip(*parts, strict=True)]

    def _nats(self, scorer: Scorer, params: Tree, progress: EvalProgress) -> np.ndarray:
        return -np.concatenate([scores.logprobs for scores in scorer(params, self._queries, progress, self.name)])


def mean_of_sets(metrics: dict[str, float]) -> dict[str, float]:
    """Where no other evaluation data is named, the tokens of all sets together stand for it."""
    names = [name.removesuffix("/loss") for name in metrics if name.endswith("/loss")]
    if not names:
        return {}
    weight = sum(metrics[f"{name}/total_weights"] for name in names)
    total = sum(metrics[f"{name}/total_weights"] * metrics[f"{name}/loss"] for name in names)
    return {"eval/avg_loss": total / weight, "eval/total_loss": total, "eval/total_weights": weight}
