"""Conversations in every form and container, packed whole, and what is said of bad ones."""

import collections
import csv
import datetime
import json
import re
from unittest import mock

import numpy as np
import pyarrow.parquet
import pytest

from MaxText import cli
from MaxText.errors import Refusal
from tests import kit
from tests.chat import material
from tests.chat.material import exchange, turn
from tests.data import samples, writers

SHORT = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
SHORT += "{{ 'a:' if add_generation_prompt }}"
KEYS = {"tokenizer_type": "bytes", "use_sft": True, "chat_template": SHORT, "max_target_length": 40, "num_epoch": 1}
SKIPPING = {"skip_records": ["too_long"]}
PAIRS = KEYS | {"use_sft": False, "use_dpo": True}


def spelled(batches):
    """Counts each segment, as text with a $ for EOS, in which what has a loss is in capitals."""
    found = collections.Counter()
    for batch in batches:
        for row in range(len(batch.inputs)):
            slots = np.flatnonzero(batch.segment_ids[row])
            for own in np.split(slots, np.flatnonzero(batch.positions[row, slots] == 0))[1:]:
                ids = [batch.inputs[row, own[0]], *batch.targets[row, own]]
                letters = [{256: "^", 257: "$"}.get(i, chr(i)) for i in ids]
                loud = [letter.upper().replace("$", "#") for letter in letters]
                found["".join(np.where([0, *batch.loss_weights[row, own]], loud, letters))] += 1
    return found


def read(folder, records=None, dataset=None, keys=KEYS, **others):
    files = {"grain_train_files": material.write(folder / "chat.jsonl", records)} if records is not None else {}
    return spelled(samples.until_the_end(samples.data(folder, dataset, **keys | files | others).train, hosts=2))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": exchange("q", "x") + exchange("r", "y"), "prompt": "q"}, "u:q$a:X#u:r$a:Y#"),
        ({"Conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "x"}]}, "u:q$a:X#"),
        ({"prompt": "q", "completion": "[1]", "system": "z", "text": "z q [1]"}, "s:z$u:q$a:[1]#"),
        (
            {"prompt": [*exchange("q", "x"), turn("user", "r")], "completion": [turn("assistant", "y")]},
            "u:q$a:x$u:r$a:Y#",
        ),
        ({"instruction": "q", "input": "r", "output": "x"}, "u:q\n\nr$a:X#"),
        ({"messages": [turn("user", "q"), turn("assistant", "x", weight=0), *exchange("r", "y")]}, "u:q$a:x$u:r$a:Y#"),
        ({"messages": exchange([{"type": "text", "text": "q"}], "x ")}, "u:q$a:X #"),
        ({"messages": {"role": ["user", "assistant"], "content": ["q", "x"]}}, "u:q$a:X#"),
    ],
)
def test_each_form_of_record(tmp_path, record, expected):
    assert read(tmp_path, [record]) == {expected: 1}


def test_named_columns_and_a_loss_on_every_token(tmp_path):
    keys = {"train_data_columns": ["ask", "reply"], "sft_train_on_completion_only": False}
    assert read(tmp_path, [{"ask": "q", "reply": "x"}], **keys) == {"u:Q#A:X#": 1}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["json", "csv", "pandas.csv", "parquet", "arrow", "tar", "mds", "tfrecord", "list"])
def test_each_container_gives_what_json_lines_give(tmp_path, kind):
    other_call = {"type": "function", "function": {"name": "go", "arguments": {"by": "sea"}}}
    conversations = [material.WITH_CALLS, [turn("user", 'a, "b"\n'), turn("assistant", "", tool_calls=[other_call])]]
    records = [{"messages": messages} for messages in conversations]
    keys = {"chat_template": material.WITH_TOOLS, "max_target_length": 200}
    expected = read(tmp_path, records, **keys)
    path = tmp_path / f"other.{kind}"
    if kind == "list":
        assert read(tmp_path, dataset=records, **keys) == expected
        return
    if kind == "json":
        path.write_text(json.dumps(records, indent=2))
    elif kind.endswith("csv"):
        with path.open("w", newline="") as file:
            spell = repr if kind == "pandas.csv" else json.dumps
            csv.writer(file).writerows([["id", "conversation"], *enumerate(map(spell, conversations))])
    elif kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"messages": conversations}), path)
    elif kind == "arrow":
        writers.arrow(path, {"messages": conversations})
    elif kind == "tar":
        writers.tar(path, [(f"{n}.json", json.dumps(record).encode()) for n, record in enumerate(records)])
    elif kind == "mds":
        writers.mds(path, [[json.dumps(messages).encode() for messages in conversations]], "json")
    else:
        from tensorboardX.record_writer import RecordWriter

        writer = RecordWriter(str(path))
        for messages in conversations:
            writer.write(samples.example(json.dumps(messages)))
        writer.close()
    assert read(tmp_path, grain_train_files=str(path), **keys) == expected
    assert len(expected) == 2


def many(count=60):
    """Returns records of uneven lengths, of which every tenth is too long, and what the others should give."""
    sizes = np.random.default_rng(0).integers(1, 25, count)
    answers = ["x" * (50 if n % 10 == 3 else size) for n, size in enumerate(sizes)]
    records = [{"prompt": str(n), "completion": answer} for n, answer in enumerate(answers)]
    return records, {f"u:{n}$a:{answer.upper()}#": 1 for n, answer in enumerate(answers) if len(answer) < 50}


@samples.MODES
def test_conversations_are_packed_whole_and_those_too_long_are_refused_or_counted(tmp_path, mode, capsys):
    records, expected = many()
    with pytest.raises(Refusal, match=r"max_target_length=40.\nSet max_target_length=57 or more, add too_long"):
        samples.data(tmp_path, grain_train_files=material.write(tmp_path / "chat.jsonl", records), **KEYS | mode)
    assert read(tmp_path, records, **mode | SKIPPING) == expected
    assert "conversations do not fit max_target_length=40, and are left out" in capsys.readouterr().err
    source = samples.data(tmp_path, grain_train_files=str(tmp_path / "chat.jsonl"), **KEYS | mode | SKIPPING).train
    if mode["token_cache"]:
        assert "6 of 60 conversations" in capsys.readouterr().err
        assert np.mean([batch.segment_ids > 0 for batch in samples.until_the_end(source)]) > 0.8
    else:
        assert samples.take(source, 30)[-1][2]["data/too_long"] == 6
    cut = read(tmp_path, records, use_truncation=True, **mode).keys() - expected.keys()
    assert [len(text) for text in cut] == [41] * 6 and "use_truncation cuts them" in capsys.readouterr().err


@samples.MODES
def test_a_mixture_with_plain_text_loses_no_token_and_resumes_anywhere(tmp_path, mode):
    records, expected = many(30)
    text = "".join(chr(ord("b") + n % 20) for n in range(100))
    sources = {"chat": records, "web": [{"text": text}]}
    mixture = [
        {"name": name, "files": material.write(tmp_path / f"{name}.jsonl", own)} for name, own in sources.items()
    ]
    keys = KEYS | SKIPPING | mode | {"data_mixture": [source | {"weight": 1} for source in mixture]}
    found = read(tmp_path, keys=keys)
    assert {segment: count for segment, count in found.items() if ":" in segment} == expected
    assert sum(len(segment) - 1 for segment in found.elements() if ":" not in segment) == len(text) + 1
    source = samples.data(tmp_path, **keys | {"num_epoch": 0}).train
    straight = samples.take(source, 14, hosts=2)
    for step in (0, 4, 9):
        kit.assert_close(samples.take(source, 4, states=straight[step][1])[-1][0], straight[step + 4][0], 0)


def test_a_stream_goes_on_at_another_length_without_loss_or_repetition(tmp_path):
    records, expected = many()
    keys = KEYS | SKIPPING | samples.STREAMED | {"grain_train_files": material.write(tmp_path / "chat.jsonl", records)}
    first = [
        parts[0] for _, parts in zip(range(2), samples.host_parts(samples.data(tmp_path, **keys).train), strict=False)
    ]
    longer = samples.data(tmp_path, **keys | {"max_target_length": 44}).train
    rest = samples.until_the_end(longer, states=[json.loads(json.dumps(first[-1].state_to_save()))])
    assert spelled([*(part.batch for part in first), *rest]) == expected


@samples.MODES
def test_a_holdout_and_training_share_out_the_conversations(tmp_path, mode):
    records, expected = many()
    files = {"grain_train_files": material.write(tmp_path / "chat.jsonl", records)}
    data = samples.data(tmp_path, eval_holdout_fraction=0.3, eval_interval=1, **KEYS | SKIPPING | mode | files)
    held_out, trained = (spelled(samples.until_the_end(source)) for source in (data.evaluation, data.train))
    assert held_out and held_out + trained == expected


@samples.MODES
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "q", "chosen": "x", "rejected": "yz"},
        {"prompt": "q", "chosen": exchange("q", "x"), "rejected": exchange("q ", "yz"), "messages": exchange("q", "x")},
        {"prompt": [turn("user", "q")], "chosen": [turn("assistant", "x")], "rejected": [turn("assistant", "yz")]},
        {"conversations": [turn("user", "q")], "chosen": turn("assistant", "x"), "rejected": turn("assistant", "yz")},
    ],
)
def test_each_form_of_pair(tmp_path, record, mode):
    found = {text.replace("q ", "q"): count for text, count in read(tmp_path, [record], keys=PAIRS | mode).items()}
    assert found == {"u:q$a:X#": 1, "u:q$a:YZ#": 1}


@samples.MODES
def test_pairs_have_a_loss_from_where_they_differ_and_stay_side_by_side(tmp_path, mode, capsys):
    start = exchange("q", "w")
    records = [
        {"chosen": start + exchange("r", "x" * n), "rejected": start + exchange("r", "y" * n)} for n in range(1, 31)
    ]
    files = {"grain_train_files": material.write(tmp_path / "pairs.jsonl", records)}
    batches = samples.until_the_end(samples.data(tmp_path, **PAIRS | SKIPPING | mode | files).train)
    assert spelled(batches) == {f"u:q$a:w$u:r$a:{letter * n}#": 1 for n in range(1, 27) for letter in "XY"}
    assert "pairs do not fit" in capsys.readouterr().err
    for batch in batches:
        assert ((batch.targets[:, :40] == ord("x")) == (batch.targets[:, 40:] == ord("y"))).all()


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"messages": exchange("q", "x") + [turn("robot", "x")]}, {}, "line 2, turn 3 has the role 'robot'"),
        ({"messages": []}, {}, "line 2 has an empty conversation"),
        ({"messages": None}, {}, "line 2 has an empty conversation"),
        ({"prompt": "q"}, {}, "line 2 has no column completion"),
        ({"messages": "hello"}, {}, "line 2 holds 'hello', not a list of turns"),
        ({"messages": [turn("user", "q")]}, {}, "line 2 has no turn of the assistant's"),
        ({"messages": exchange("q", None)}, {}, "line 2, turn 2 has no content"),
        ({"messages": exchange([{"type": "image"}], "x")}, {}, "line 2, turn 1 has a part of type 'image'"),
        ({"messages": exchange("q", "\ud800")}, {}, "line 2 has half of a surrogate pair"),
        ({"messages": exchange("q", "x"), "tools": "{"}, {}, "line 2 has tools='{'"),
        ({"body": "q"}, {}, "line 2 has no column messages"),
        (
            {"messages": exchange("q", "x")[::-1]},
            {"chat_template": next(iter(material.STYLES.values()))[0]},
            "line 2 makes the chat template fail: Turns must alternate",
        ),
        ({}, {"chat_template": "{{ messages.__class__.__mro__ }}"}, "line 1 makes the chat template fail"),
        ({}, {"chat_template": "{% for %}"}, "Line 1 of the chat template is not valid Jinja"),
        ({}, {"chat_template": "", "chat_template_path": "/absent.jinja"}, "/absent.jinja has no chat template"),
        ({}, {"use_sft": False}, "chat_template has no effect on training without use_sft"),
        ({"prompt": "q", "completion": "x"}, {"max_target_length": 4}, "2 of 2 conversations do not fit"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, record, keys, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        read(tmp_path, [{"messages": exchange("q", "x")}, record], **keys)


def test_plain_text_alone_is_no_sft(tmp_path):
    with pytest.raises(Refusal, match="holds no conversations"):
        read(tmp_path, [{"text": "warp"}])


@pytest.mark.slow
def test_a_resumed_run_keeps_the_date_of_its_first_day(base, tmp_path):
    keys = {"chat_template": "{{ strftime_now('%d') }}" + SHORT, "learning_rate_schedule_steps": 4}
    straight = material.tune(tmp_path, base, run_name="straight", steps=4, **keys).folder
    material.tune(tmp_path, base, steps=2, **keys)
    tomorrow = datetime.date.today() + datetime.timedelta(days=1)
    later = mock.Mock(wraps=datetime.date, today=lambda: tomorrow)
    with mock.patch("MaxText.data.build.spec.datetime", mock.Mock(date=later)):
        assert kit.metric(material.tune(tmp_path, base, steps=4, **keys).folder) == kit.metric(straight)


def test_inspect_data_shows_what_has_a_loss(tmp_path, capsys):
    files = material.write(tmp_path / "chat.jsonl", [{"messages": exchange("warp?", "weft")}])
    with kit.on_devices(1):
        assert cli.main(["inspect_data", *kit.arguments(kit.run_keys(tmp_path, **KEYS, grain_train_files=files))]) == 0
    assert "    no loss 'u:warp?<eos>a:'\n    loss    'weft<eos>'\n" in capsys.readouterr().out
