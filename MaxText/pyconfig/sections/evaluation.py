"""What is evaluated, besides the loss on the evaluation data."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, CountOrUnset, PositiveOrUnset, Section
from MaxText.pyconfig.sections.data import Paths

RESERVED_NAMES = ("ema", "tasks")  # Other metrics lie under `eval/ema/` and `eval/tasks/`.


class EvalSet(BaseModel):
    """One entry of `eval_sets`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, coerce_numbers_to_str=True)

    name: Annotated[str, Field(min_length=1)]
    files: Paths


class EvaluationKeys(Section):
    """Named sets, benchmarks and samples."""

    eval_sets: tuple[EvalSet, ...]
    eval_tasks: tuple[str, ...]
    eval_tasks_dir: str
    eval_tasks_interval: PositiveOrUnset
    eval_tasks_limit: Count
    eval_tasks_num_fewshot: CountOrUnset
    eval_prompts: tuple[str, ...]
    eval_output_file: str

    def check(self) -> None:
        self.need("eval_tasks", "eval_tasks_dir", "eval_tasks_interval", "eval_tasks_limit", "eval_tasks_num_fewshot")
        names = [entry.name for entry in self.eval_sets]
        if len(set(names)) < len(names):
            raise Refusal(f"eval_sets has the names {', '.join(names)}. Give each set its own.")
        for name in names:
            if name in RESERVED_NAMES or "/" in name:
                raise Refusal(f"eval_sets has the name {name}, which would be taken for other metrics. Choose another.")
