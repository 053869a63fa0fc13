import json

import pytest

from tests import kit, mishaps


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    """The files of two sets, and their documents. Some are much longer than the context."""
    folder = tmp_path_factory.mktemp("sets")
    documents = {
        "woven": kit.write_corpus(folder / "woven.jsonl", 12, seed=1),
        "digits": ["3.14159 26535 89793 23846 26433 83279 50288", "2", "1 1 2 3 5 8"],
    }
    (folder / "digits.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents["digits"]))
    return [{"name": name, "files": str(folder / f"{name}.jsonl")} for name in documents], documents


@pytest.fixture(scope="session")
def evaluated(tmp_path_factory, texts):
    """The tiny run, with an average of its weights and evaluations after steps 1, 3 and 5. Tests must not change it."""
    folder = tmp_path_factory.mktemp("evaluated")
    kit.write_corpus(folder / "corpus.jsonl")
    run = mishaps.Run(folder, folder / "corpus.jsonl")
    run.own_keys = {
        "ema_decay": 0.5,
        "eval_interval": 2,
        "eval_sets": texts[0],
        "grain_eval_files": texts[0][0]["files"],
        "eval_prompts": ["warp ", "<b>"],
        "max_new_tokens": 5,
    }
    return run.train(**run.own_keys)
