"""Keys without effect, text that YAML would rewrite, and values that are far too large."""

import re
import subprocess
import sys

import pytest

from MaxText import console
from MaxText.errors import Refusal
from MaxText.pyconfig import Request, load
from MaxText.pyconfig.files import defaults
from tests import kit, mishaps

NUMERIC = [
    key
    for key, value in defaults().items()
    if type(value) in (int, float) and not isinstance(kit.config().flat(secrets=True)[key], bool)
]


def test_each_key_without_effect_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(console, "_said", set())
    idle = {
        "grain_eval_files": "nothing/*",
        "eval_steps": 3,
        "eval_per_device_batch_size": 2,
        "max_eval_tokens": 9,
        "adamw_mask": ["norm", "no_such_weight"],
        "sa_block_q": 128,
        "checkpoint_period": 3,
        "async_checkpointing": False,
        "train_data_columns": ["body"],
        "profiler_steps": 2,
        "max_corpus_chars": 9,
        "dump_hlo_upload_all": True,
        "stack_trace_interval_seconds": 5,
        "auto_config_reference_batch": 8,
    }
    (tmp_path / "a.txt").write_text("warp and weft " * 20)
    mishaps.Run(tmp_path, tmp_path / "a.txt").train(enable_checkpointing=False, steps=1, **idle)
    warnings = "".join(line for line in capsys.readouterr().err.splitlines() if "no effect" in line)
    assert [key for key in idle if key not in warnings] == []


def test_a_decay_mask_that_matches_nothing_is_refused(tmp_path):
    with pytest.raises(Refusal, match="matches no weight, so all would decay"):
        kit.train(tmp_path, adamw_mask=["LayerNorm"])


def test_text_in_yaml_stays_as_typed(tmp_path):
    (tmp_path / "x.yml").write_text(
        "run_name: 1.10\nprompt: 12:30\nhf_data_dir: 007\nhf_name: no\ntrain_data_columns: text\n"
        "decode_stop_strings: [1e3, 1.50, on]\nsteps: 1_000\nscan_layers: false\n"
        "data_mixture: [{name: 2024.10, files: 010, weight: 0.5}]\n"
    )
    keys = load(Request.parse([str(tmp_path / "x.yml"), "eval_prompts=[12:30, yes]"])).flat()
    wanted = {"run_name": "1.10", "prompt": "12:30", "hf_data_dir": "007", "hf_name": "no", "steps": 1000}
    wanted |= {"train_data_columns": ["text"], "decode_stop_strings": ["1e3", "1.50", "on"], "scan_layers": False}
    wanted |= {"data_mixture": [{"name": "2024.10", "files": "010", "weight": 0.5, "tokenizer": ""}]}
    assert {key: keys[key] for key in wanted} == wanted and keys["eval_prompts"] == ["12:30", "yes"]


def test_a_value_beyond_64_bits_is_refused_for_every_numeric_key():
    assert len(NUMERIC) > 140
    for key in NUMERIC:
        with pytest.raises(Refusal, match=key):
            kit.config(**{key: 10**40})


CAPPED = """
import os, resource, signal, sys, traceback
from MaxText import cli
from tests import kit
import MaxText.commands.train, MaxText.store.arrays

for key in sys.argv[2:]:
    sys.stdout.flush()
    if pid := os.fork():
        print("result", key, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        continue
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    signal.alarm(90)
    keys = kit.run_keys(f"{sys.argv[1]}/{key}", grain_train_files=f"{sys.argv[1]}/corpus.jsonl", steps=2, num_epoch=9)
    try:
        os._exit(cli.main(["train", *kit.arguments(keys | {key: 10**12})]))
    except BaseException:
        traceback.print_exc(limit=-2)
        os._exit(99)
"""


@pytest.mark.exhaustive
def test_a_trillion_is_refused_or_harmless_for_every_numeric_key_under_a_memory_cap(tmp_path):
    kit.write_corpus(tmp_path / "corpus.jsonl")
    variables = kit.os.environ | {"XLA_FLAGS": kit.xla_flags.for_cpu(1)}
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, tmp_path, *NUMERIC], cwd=kit.ROOT, env=variables, capture_output=True, text=True
    )
    codes = dict(re.findall(r"(?m)^result (\w+) (-?\d+)$", result.stdout))
    assert list(codes) == NUMERIC
    assert {key: code for key, code in codes.items() if code not in ("0", "2")} == {}, result.stderr[-6000:]


@pytest.mark.parametrize(
    ("key", "switch"),
    [
        ("wsd_decay_steps", "lr_schedule_type=wsd"),
        ("muon_weight_decay", "opt_type=muon"),
        ("global_rampup_samples", "enable_rampup_batch_size=true"),
    ],
)
def test_a_new_run_that_lacks_the_switch_of_a_way_of_training_is_refused(tmp_path, key, switch):
    with pytest.raises(Refusal, match=f"{key} has no effect without {switch}. Add that"):
        kit.train(tmp_path, **{key: 2})


def test_an_argument_that_a_configs_first_phase_would_replace_is_refused(tmp_path):
    (tmp_path / "a.yml").write_text("phases: [{start_step: 0, max_target_length: 32}]")
    with pytest.raises(Refusal, match="max_target_length would have no effect"):
        load(Request(str(tmp_path / "a.yml"), {"max_target_length": 64}))
