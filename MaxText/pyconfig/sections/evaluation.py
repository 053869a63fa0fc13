"""What is evaluated, besides the loss on the evaluation data."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, CountOrUnset, PositiveOrUnset, Section
from MaxText.pyconfig.sections.data import Paths
from MaxText.pyconfig.usage import Condition, needs

RESERVED_NAMES = ("ema", "tasks")  # Other metrics lie under `eval/ema/` and `eval/tasks/`.

_IN_INTERVALS = Condition("without eval_interval", lambda keys: keys["eval_interval"] > 0, "Set that too.")
_TASKS_IN_INTERVALS = Condition(
    "without eval_interval or eval_tasks_interval",
    lambda keys: keys["eval_interval"] > 0 or keys["eval_tasks_interval"] > 0,
    "Set one.",
)
_NOT_IN_TRAINING = Condition("on training", lambda _: False, "It is for `maxloom eval`; training writes metrics.jsonl.")


class EvalSet(BaseModel):
    """One entry of `eval_sets`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    name: Annotated[str, Field(min_length=1)]
    files: Paths


class EvaluationKeys(Section):
    """Named sets, benchmarks and samples."""

    eval_sets: Annotated[tuple[EvalSet, ...], _IN_INTERVALS]
    eval_tasks: Annotated[tuple[str, ...], _TASKS_IN_INTERVALS]
    eval_tasks_dir: Annotated[str, needs("eval_tasks")]
    eval_tasks_interval: Annotated[PositiveOrUnset, needs("eval_tasks")]
    eval_tasks_limit: Annotated[Count, needs("eval_tasks")]
    eval_tasks_num_fewshot: Annotated[CountOrUnset, needs("eval_tasks")]
    eval_prompts: Annotated[tuple[str, ...], _IN_INTERVALS]
    eval_output_file: Annotated[str, _NOT_IN_TRAINING]

    def check(self) -> None:
        names = [entry.name for entry in self.eval_sets]
        if len(set(names)) < len(names):
            raise Refusal(f"eval_sets has the names {', '.join(names)}. Give each set its own.")
        for name in names:
            if name in RESERVED_NAMES or "/" in name:
                raise Refusal(f"eval_sets has the name {name}, which would be taken for other metrics. Choose another.")
