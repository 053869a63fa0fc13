"""Loads the benchmarks of `eval_tasks` through lm-evaluation-harness."""

import contextlib
import difflib
import importlib.util
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from MaxText.errors import MaxloomError, Refusal
from MaxText.pyconfig.sections.evaluation import EvaluationKeys

# The seeds of the harness's own command.
_PYTHON_SEED = 0
_NUMPY_SEED = 1234


def load(keys: EvaluationKeys) -> dict[str, Any]:
    """Returns the tasks with their data, as the harness's evaluator takes them."""
    if not importlib.util.find_spec("lm_eval"):
        raise Refusal("eval_tasks needs lm-evaluation-harness. Install it with: pip install 'maxloom[eval]'")
    manager = _manager(keys)
    with explained("cannot be loaded"), seeded():
        return manager.load(list(keys.eval_tasks))


def questions(keys: EvaluationKeys) -> dict[str, list[str]]:
    """Returns the longest text of each document of each task. That is its question or passage, without a template."""
    tasks = load(keys)["tasks"]
    with explained("cannot be loaded"):
        return {name: [_longest_text(document) for document in task.eval_docs] for name, task in tasks.items()}


def _longest_text(value: Any) -> str:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return max(map(_longest_text, value), key=len, default="")
    return value if isinstance(value, str) else ""


def _manager(keys: EvaluationKeys) -> Any:
    """Returns an index that has all the named tasks. The harness's own thousands are read only if they are needed."""
    from lm_eval.tasks import TaskManager

    folder = Path(keys.eval_tasks_dir).expanduser() if keys.eval_tasks_dir else None
    if folder:
        _check_folder(folder)
        own = TaskManager(include_path=folder, include_defaults=False)
        if set(keys.eval_tasks) <= {*own.all_subtasks, *own.all_tags}:
            return own
    manager = TaskManager(include_path=folder)
    for name in keys.eval_tasks:
        if name not in manager.all_tasks and not Path(name).is_file():
            nearest = "".join(
                f" Did you mean {other}?" for other in difflib.get_close_matches(name, manager.all_tasks, 1)
            )
            where = f"nor a .yaml file in {folder}" if folder else "and eval_tasks_dir names no folder of your own"
            raise Refusal(f"eval_tasks has {name}, which is not among the harness's tasks, {where}.{nearest}")
    return manager


def _check_folder(folder: Path) -> None:
    """The harness passes over a file that it cannot read without a word."""
    if not folder.is_dir():
        raise Refusal(f"eval_tasks_dir={folder} is no local folder. Check the path.")
    for path in sorted(folder.glob("**/*.yaml")):
        try:
            yaml.compose(path.read_bytes())
        except yaml.YAMLError as error:
            raise Refusal(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None


@contextlib.contextmanager
def explained(what: str, *passing: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Templates, data sets and metrics share no base class.
        if isinstance(error, (MaxloomError, *passing)):
            raise
        reason = " ".join(str(error).split())[:300]
        raise Refusal(
            f"eval_tasks {what}: {type(error).__name__}: {reason}\nCheck the task's file and data."
        ) from error


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """Some tasks draw from the global generators. Those are put back afterwards."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
