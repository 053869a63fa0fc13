"""Records as public data sets lay them out: every text reaches the model, or the field that would not is named."""

import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from MaxText.errors import Refusal
from tests import kit
from tests.chat import styles
from tests.chat.material import exchange, turn

CHAT = {"chat_template": styles.LIKE_QWEN3}
DPO = {"use_dpo": True}
Q = "u:Warp?<eos><|assistant|>"
WEFT = f"{Q}«Weft.<eos>»"
REED = f"{Q}«Reed.<eos>»"
WEATHER = {"name": "weather", "description": "Tells it.", "parameters": {"type": "object", "properties": {}}}
CALLING = '[weather]u:Rain?<eos><|assistant|>«(weather {"city": "Oslo"})<eos>»t:Dry.<eos><|assistant|>«Not today.<eos>»'

CONVERSATIONS = {
    "alpaca": (
        {
            "instruction": "Name it.",
            "input": "A frame.",
            "output": "A loom.",
            "system": "Be brief.",
            "history": [["Warp?", "Weft."], ["Why?", "It crosses."]],
            "id": "a-1",
        },
        f"s:Be brief.<eos>{WEFT}u:Why?<eos><|assistant|>«It crosses.<eos>»"
        "u:Name it.\n\nA frame.<eos><|assistant|>«A loom.<eos>»",
    ),
    "alpaca, written out as well": (
        {
            "instruction": "Warp?",
            "input": "",
            "output": "Weft.",
            "text": "### Instruction:\nWarp?\n### Response:\nWeft.",
        },
        WEFT,
    ),
    "dolly": (
        {"instruction": "Name it.", "context": "A frame.", "response": "A loom.", "category": "closed_qa"},
        "u:Name it.\n\nA frame.<eos><|assistant|>«A loom.<eos>»",
    ),
    "openorca": (
        {"id": "niv.1", "system_prompt": "Be brief.", "question": "Warp?", "response": "Weft."},
        f"s:Be brief.<eos>{WEFT}",
    ),
    "sharegpt": (
        {
            "conversations": [
                {"from": "human", "value": "Warp?", "weight": 0.0},
                {"from": "gpt", "value": "Weft.", "weight": 1.0},
            ],
            "source": "made up",
            "quality_score": 4.5,
        },
        WEFT,
    ),
    "sharegpt with calls": (
        {
            "conversations": [
                {"from": "human", "value": "Rain?"},
                {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
                {"from": "observation", "value": "Dry."},
                {"from": "gpt", "value": "Not today."},
            ],
            "tools": json.dumps([WEATHER]),
        },
        CALLING,
    ),
    "openai with tools": (
        {
            "messages": [
                turn("user", "Rain?"),
                turn(
                    "assistant",
                    None,
                    tool_calls=[
                        {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
                    ],
                ),
                turn("tool", "Dry.", tool_call_id="c"),
                turn("assistant", "Not today.", refusal=None),
            ],
            "tools": [{"type": "function", "function": WEATHER | {"parameters": {"type": "object"}}}],
            "parallel_tool_calls": False,
        },
        CALLING,
    ),
    "openai with functions": (
        {
            "messages": [
                turn("user", "Rain?"),
                {"role": "assistant", "function_call": {"name": "weather", "arguments": '{"city": "Oslo"}'}},
                turn("function", "Dry.", name="weather"),
                turn("assistant", "Not today."),
            ],
            "functions": [{"name": "weather"}],
        },
        CALLING,
    ),
    "a completion beside messages": (
        {"messages": [*exchange("Warp?", "Reed."), turn("user", "Warp?")], "completion": "Weft."},
        f"{Q}Reed.<eos>{WEFT}",
    ),
    "an answer that is JSON": (
        {"prompt": "Warp?", "completion": '{"from": "a", "value": 3}'},
        Q + '«{"from": "a", "value": 3}<eos>»',
    ),
}
PAIRS = {
    "orca": (
        {"system": "Be kind", "question": "Warp?", "chosen": "Weft.", "rejected": "Reed.", "chosen_score": 9},
        [f"s:Be kind<eos>{WEFT}", f"s:Be kind<eos>{REED}"],
    ),
    "ultrafeedback": (
        {
            "prompt": "Warp?",
            "prompt_id": "9f3c",
            "chosen": exchange("Warp?", "Weft."),
            "rejected": exchange("Warp?", "Reed."),
            "messages": exchange("Warp?", "Weft."),
            "score_chosen": 8.5,
            "rejected-model": "made up",
        },
        [WEFT, REED],
    ),
    "alpaca": (
        {
            "instruction": "Name it.",
            "input": "A frame.",
            "history": [["Warp?", "Weft."]],
            "chosen": "A",
            "rejected": "B",
        },
        [f"{Q}Weft.<eos>u:Name it.\n\nA frame.<eos><|assistant|>«{answer}<eos>»" for answer in "AB"],
    ),
    "an input alone": ({"input": "Warp?", "chosen": "Weft.", "rejected": "Reed."}, [WEFT, REED]),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "Warp?"}], "chosen": "Weft.", "rejected": "Reed."},
        [WEFT, REED],
    ),
    "openai": (
        {
            "input": {"messages": [turn("user", "Warp?")], "parallel_tool_calls": True},
            "preferred_output": [turn("assistant", "Weft.")],
            "non_preferred_output": [turn("assistant", "Reed.")],
        },
        [WEFT, REED],
    ),
}


def saved(folder, record, container):
    """Returns the keys that name a file with the record."""
    path = folder / f"records.{container.split()[-1]}"
    if container == "jsonl":
        path.write_text(json.dumps(record))
    elif container == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    elif container == "parquet, then csv":
        pd = pytest.importorskip("pandas")
        pd.DataFrame([record]).to_parquet(folder / "first.parquet")
        pd.read_parquet(folder / "first.parquet").to_csv(path)
    else:
        cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in record.values()]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([[name.title() for name in record], cells])
    return {"grain_train_files": str(path)}


def with_own_template(folder):
    """Returns the keys of a tokenizer that brings its template, so that no key asks for one."""
    path = styles.write_tokenizer(folder)
    (folder / "tokenizer" / "chat_template.jinja").write_text(styles.LIKE_QWEN3)
    return {"tokenizer_path": path}


THROUGH_PANDAS = pytest.param("parquet, then csv", marks=pytest.mark.peer)
CONTAINERS = pytest.mark.parametrize("container", ["jsonl", "csv", "parquet", THROUGH_PANDAS])


@CONTAINERS
@pytest.mark.parametrize("layout", CONVERSATIONS)
def test_every_text_of_a_conversation_reaches_the_model(tmp_path, layout, container):
    record, expected = CONVERSATIONS[layout]
    assert styles.read(tmp_path, **CHAT | saved(tmp_path, record, container)) == [expected]


@CONTAINERS
@pytest.mark.parametrize("layout", PAIRS)
def test_every_text_of_a_pair_reaches_the_model(tmp_path, layout, container):
    record, expected = PAIRS[layout]
    assert styles.read(tmp_path, **DPO | with_own_template(tmp_path) | saved(tmp_path, record, container)) == expected


def test_an_input_is_read_beside_named_columns(tmp_path):
    record = {"Instruction": "Name it.", "Input": "A frame.", "Output": "A loom."}
    rows = styles.read(tmp_path, [record], train_data_columns=["Instruction", "Output"], **CHAT)
    assert rows == ["u:Name it.\n\nA frame.<eos><|assistant|>«A loom.<eos>»"]


@pytest.mark.parametrize(
    "flag", [{"train": False}, {"masked": True}, {"loss_mask": 0}, {"loss": "false"}, {"weight": "0.0"}], ids=str
)
def test_a_turn_that_is_flagged_has_no_loss(tmp_path, flag):
    record = {
        "messages": [turn("user", "Warp?", **flag), turn("assistant", "Reed.", **flag), *exchange("Warp?", "Weft.")]
    }
    assert styles.read(tmp_path, [record], **CHAT) == [f"{Q}Reed.<eos>{WEFT}"]
    with pytest.raises(Refusal, match="but sft_train_on_completion_only=false gives every token a loss"):
        styles.read(tmp_path, [record], sft_train_on_completion_only=False, **CHAT)


@pytest.mark.parametrize("keys", [{}, DPO, DPO | {"token_cache": False}], ids=["sft", "dpo", "streamed"])
@pytest.mark.parametrize(
    "extra",
    [{"passage": "A frame."}, {"label": False}, {"weight": 0.5}, {"final_answer": 12}, {"images": ["loom.png"]}],
    ids=str,
)
def test_a_column_that_would_not_be_read_is_refused_before_the_first_batch(tmp_path, extra, keys):
    (name,) = extra
    good = {"prompt": "Warp?"} | ({"chosen": "Weft.", "rejected": "Reed."} if keys else {"completion": "Weft."})
    with pytest.raises(Refusal, match=rf"line 2 has the column {name}=.*\n.*'ignored_data_columns=\[{name}\]'"):
        styles.read(tmp_path, [good, good | extra], **CHAT | keys)
    assert styles.read(tmp_path, [good | extra], ignored_data_columns=[name], **CHAT | keys)[0] == WEFT


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"prompt": "q", "chosen": None, "rejected": "b"}, DPO, "has nothing in chosen"),
        ({"prompt": "q", "chosen": " ", "rejected": "b"}, DPO, "has nothing in chosen"),
        ({"prompt": None, "chosen": "a", "rejected": "b"}, DPO, "has an empty prompt"),
        ({"question": "", "chosen": "a", "rejected": "b"}, DPO | CHAT, "has an empty prompt"),
        ({"chosen": exchange("q", ""), "rejected": exchange("q", "b")}, DPO | CHAT, "has an empty answer in turn 2"),
        ({"messages": exchange("q", "")}, CHAT, "has an empty answer in turn 2"),
        ({"instruction": "q", "output": ""}, CHAT, "has an empty answer"),
    ],
)
def test_a_record_without_an_answer_is_refused_unless_it_is_to_be_skipped(tmp_path, record, keys, message):
    good = {"prompt": "q"} | ({"chosen": "a", "rejected": "b"} if "use_dpo" in keys else {"completion": "a"})
    with pytest.raises(Refusal, match=f"{message}.*add no_answer to skip_records"):
        styles.read(tmp_path, [good, record], **keys)
    expected = styles.read(tmp_path, [good], **keys)
    assert styles.read(tmp_path, [good, record], skip_records=["no_answer"], **keys) == expected


@pytest.mark.parametrize(
    ("record", "keys", "message"),
    [
        ({"task_text": "Warp?", "chosen": "a", "rejected": "b"}, DPO, "has the column task_text='Warp?'"),
        ({"messages": exchange("q", "a"), "completion": "b"}, CHAT, "has the column completion='b'"),
        ({"messages": [turn("user", "q", hint="a"), turn("assistant", "a")]}, CHAT, "turn 1 has the field hint='a'"),
        ({"prompt": str(exchange("q", "a"))[:-9], "completion": "b"}, CHAT, "begins as a list of turns"),
        ({"prompt": "q", "chosen": "a", "rejected": "b"}, CHAT, "or use_dpo=true for pairs"),
    ],
)
def test_what_cannot_be_placed_is_named(tmp_path, record, keys, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        styles.read(tmp_path, [record], **keys)


@pytest.mark.parametrize("mode", [{}, {"token_cache": True}], ids=["in memory", "cached"])
def test_the_first_token_of_a_pair_is_scored_and_nothing_comes_between_prompt_and_answer(tmp_path, mode):
    rows = styles.read(tmp_path, [{"chosen": "4", "rejected": "5"}], add_bos=False, **DPO | mode)
    assert rows == ["<bos>«4<eos>»", "<bos>«5<eos>»"]
    pieces = str(kit.ROOT / "assets" / "tokenizer.demo")
    record = {"prompt": "Answer:\n", "chosen": "the king", "rejected": "a queen"}
    rows = styles.read(tmp_path, [record], tokenizer_path=pieces, **DPO | mode)
    assert [row[row.index("Answer") :] for row in rows] == ["Answer:\n«the king</s>»", "Answer:\n«a queen</s>»"]


@pytest.mark.parametrize(
    ("record", "keys", "shown"),
    [
        (
            {"prompt": "q", "completion": "a"},
            CHAT,
            "example, from the first record:\n  no loss 'u:q<eos><|assistant|>'",
        ),
        ({"prompt": "q", "chosen": "b", "rejected": "a"}, DPO, "rejected, from the first record:\n  no loss '<bos>q'"),
    ],
    ids=["sft", "dpo"],
)
def test_the_first_record_is_shown_with_its_loss_mask(tmp_path, capsys, record, keys, shown):
    styles.read(tmp_path, [record], **keys)
    assert f"{shown}\n  loss    'a<eos>'\n" in capsys.readouterr().out
