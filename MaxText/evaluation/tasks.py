"""Benchmarks through lm-evaluation-harness, in this process. Every host runs the harness on all documents."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from MaxText import console
from MaxText.data import benchmarks
from MaxText.evaluation.generation import Prompt
from MaxText.evaluation.progress import CutShort
from MaxText.evaluation.scoring import Query, Scores
from MaxText.inference.chat import Chat
from MaxText.pyconfig.sections.evaluation import EvaluationKeys
from MaxText.tokenizer import Tokenizer

_FEWSHOT_SEED = 1234  # That of the harness's own command, which chooses the solved examples.


class Tasks:
    """The tasks of `eval_tasks`, with their data loaded."""

    def __init__(
        self, keys: EvaluationKeys, tokenizer: Tokenizer, add_bos: bool, chat: Chat | None = None, system: str = ""
    ) -> None:
        """With `chat`, each question is a user's turn, after the `system` turn if there is one."""
        self._keys = keys
        self._tokenizer = tokenizer
        self._add_bos = add_bos
        self._chat = chat
        self._system = system
        self._loaded = benchmarks.load(keys)
        for task in self._loaded["tasks"].values():
            own = task.get_config("num_fewshot")
            wanted = keys.eval_tasks_num_fewshot
            # A task that asks for 0 itself has no examples to give.
            task.set_config(key="num_fewshot", value=own or 0 if wanted == -1 or own == 0 else wanted)

    def rehearse(self, context: int) -> None:
        """Runs the tasks on made-up answers, so that a fault in one is found before any training."""

        def score(queries: Sequence[Query]) -> list[Scores]:
            return [Scores(np.array([-1.0]), np.array([False]))] * len(queries)

        self.metrics(context, score, write=lambda prompts: ["answer"] * len(prompts))

    def metrics(
        self,
        context: int,
        score: Callable[[Sequence[Query]], list[Scores]],
        write: Callable[[Sequence[Prompt]], list[str]],
    ) -> dict[str, float]:
        """Returns the harness's figures under its names, and beside them what a reader must know of each."""
        from MaxText.evaluation.harness_model import HarnessModel

        model = HarnessModel(self._tokenizer, self._add_bos, context, score, write, self._chat)
        metrics = self._run(model, self._loaded)
        for name, was_cut in model.was_cut.items():
            if any(was_cut):
                metrics[f"eval/tasks/{name}/truncated_fraction"] = float(np.mean(was_cut))
                console.warn_once(
                    f"{sum(was_cut):,} of {len(was_cut):,} requests of {name} do not fit a context of {context} "
                    "tokens, so they lose their beginnings, as in the harness. truncated_fraction records that."
                )
        tasks = self._loaded["tasks"]
        rolling = {name: task for name, task in tasks.items() if task.OUTPUT_TYPE == "loglikelihood_rolling"}
        if rolling and model.doubles_bos:
            console.say_once(
                "note: the harness starts a rolling likelihood with two BOS. The /one_bos figures have one."
            )
            model.doubles_bos = False
            metrics |= {f"{name}/one_bos": value for name, value in self._run(model, {"tasks": rolling}).items()}
        return dict(sorted(metrics.items()))

    def _run(self, model: Any, loaded: dict[str, Any]) -> dict[str, float]:
        from lm_eval import evaluator

        for task in loaded["tasks"].values():
            task.set_fewshot_seed(seed=_FEWSHOT_SEED)
        with benchmarks.explained("cannot be run", CutShort), benchmarks.seeded(), _without_its_bars():
            found = evaluator.evaluate(
                model,
                loaded,
                limit=self._keys.eval_tasks_limit or None,
                bootstrap_iters=0,  # Standard errors are left out: the harness would fork this process for them.
                log_samples=False,
                system_instruction=self._system or None,
                apply_chat_template=self._chat is not None,
                fewshot_as_multiturn=self._chat is not None,
            )
        metrics = {}
        for task_name, results in found["results"].items():
            for label, value in results.items():
                name, comma, answer_filter = label.partition(",")
                if comma and not name.endswith("_stderr") and isinstance(value, int | float | np.number):
                    suffix = "" if answer_filter == "none" else f"/{answer_filter}"
                    metrics[f"eval/tasks/{task_name}/{name}{suffix}"] = float(value)
        return metrics


@contextlib.contextmanager
def _without_its_bars() -> Iterator[None]:
    """The harness would draw a bar for each task into the log, at every evaluation, and has no switch for that."""
    from lm_eval.api import task

    bar = task.tqdm
    task.tqdm = functools.partial(bar, disable=True)
    try:
        yield
    finally:
        task.tqdm = bar
