"""Score a run, a checkpoint or a Hugging Face model: losses, bits per byte, benchmarks and samples.

maxloom eval run_name=demo
maxloom eval run_name=demo use_ema=true 'eval_sets=[{name: news, files: news.jsonl}]' eval_output_file=scores.json
maxloom eval load_parameters_path=hf://HuggingFaceTB/SmolLM2-135M 'eval_tasks=[hellaswag,arc_easy]'

Unless something is named to evaluate, a run is evaluated as it was in training.
"""

from MaxText import console
from MaxText.evaluation.of_weights import config_for_evaluation, evaluate
from MaxText.pyconfig import Request
from MaxText.store.quiet import mute_echoes_of_failed_writes
from MaxText.telemetry.results import lines

MAIN_KEYS = (
    "run_name",
    "load_parameters_path",
    "use_ema",
    "eval_sets",
    "grain_eval_files",
    "max_eval_tokens",
    "eval_tasks",
    "eval_tasks_dir",
    "eval_tasks_limit",
    "eval_tasks_num_fewshot",
    "eval_prompts",
    "use_chat_template",
    "eval_output_file",
    "max_target_length",
    "dtype",
)


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    for line in lines(evaluate(config_for_evaluation(request))):
        console.say(line)
