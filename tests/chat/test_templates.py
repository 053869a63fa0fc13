"""`apply_chat_template` is the reference for ids. Masks are counted out from its offsets."""

import json

import numpy as np
import pytest

from MaxText.data.batch import HostShard
from MaxText.tokenizer import hf_export
from tests import kit
from tests.chat import material
from tests.data import samples

pytestmark = pytest.mark.peer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECES = str(kit.ROOT / "assets" / "tokenizer.demo")


def first_row(folder, records, **keys):
    """Returns the data, and each record's ids and mask as training gets them."""
    files = {"grain_train_files": material.write(folder / "chat.jsonl", records), "use_sft": True}
    usual = {"max_target_length": 512, "vocab_size": 49152, "packing": False, "enable_data_shuffling": False}
    data = samples.data(folder, **usual | files | keys)
    batch = next(data.train.batches(HostShard.whole(len(records)))).batch
    rows = []
    for row, is_real in enumerate(batch.segment_ids > 0):
        ids = [batch.inputs[row, 0], *batch.targets[row, is_real]]
        rows.append((ids, [0, *batch.loss_weights[row, is_real]]))
    return data, rows


def their_tokenizer(source):
    import transformers

    return transformers.PreTrainedTokenizerFast.from_pretrained(source)


def exported(data, folder):
    for name, content in hf_export.files(data.tokenizer, add_bos=True).items():
        (folder / name).write_bytes(content)
    return their_tokenizer(folder)


def assert_as_counted(theirs, messages, row, spans, **options):
    """`spans` are the texts that should have a loss, in their order from the end."""
    ids, mask = row
    assert ids == theirs.apply_chat_template(messages, **options)["input_ids"]
    text = theirs.apply_chat_template(messages, tokenize=False, **options)
    has_loss = np.zeros(len(text), bool)
    limit = len(text)
    for span in reversed(spans):
        limit = text.rindex(span, 0, limit)
        has_loss[limit : limit + len(span)] = True
    offsets = theirs(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    assert mask == [has_loss[start:stop].any() for start, stop in offsets]


def answers(messages, form, eos):
    texts = [turn["content"] for turn in messages if turn["role"] == "assistant"]
    spans = [form.replace("END", eos).replace("{}", text) for text in texts]
    return [span.replace("THINK", "") for span in spans[:-1]] + [spans[-1].replace("THINK", "<think></think>")]


def test_smollm2_with_its_own_template(tmp_path):
    records = [{"messages": messages} for messages in material.CONVERSATIONS]
    _, rows = first_row(tmp_path, records, tokenizer_path=f"hf://{SMOL}")
    for messages, row in zip(material.CONVERSATIONS, rows, strict=True):
        assert_as_counted(their_tokenizer(SMOL), messages, row, answers(messages, "{}END", "<|im_end|>"))


@pytest.mark.parametrize("style", material.STYLES)
@pytest.mark.parametrize("tokenizer_path", [f"hf://{SMOL}", PIECES], ids=["byte-level", "sentencepiece"])
def test_templates_of_other_styles(style, tokenizer_path, tmp_path):
    source, form = material.STYLES[style]
    (tmp_path / "style.jinja").write_text(source)
    records = [{"messages": messages} for messages in material.CONVERSATIONS]
    data, rows = first_row(
        tmp_path, records, tokenizer_path=tokenizer_path, chat_template_path=f"{tmp_path}/style.jinja"
    )
    theirs = exported(data, tmp_path)
    assert theirs.chat_template == source
    for messages, row in zip(material.CONVERSATIONS, rows, strict=True):
        assert_as_counted(theirs, messages, row, answers(messages, form, theirs.eos_token))


@pytest.mark.parametrize("tokenizer_path", [f"hf://{SMOL}", PIECES], ids=["byte-level", "sentencepiece"])
def test_a_plain_transcript_gets_eos_after_each_answer(tokenizer_path, tmp_path):
    messages = material.CONVERSATIONS[1]
    keys = {"tokenizer_path": tokenizer_path, "chat_template": material.TRANSCRIPT}
    data, rows = first_row(tmp_path, [{"messages": messages}] * 3, **keys)
    theirs = exported(data, tmp_path)
    for stop, (ids, mask) in zip((3, 5, 7), rows, strict=True):
        assert (ids[-1], mask[-1]) == (theirs.eos_token_id, 1)
        assert_as_counted(theirs, messages[:stop], (ids[:-1], mask[:-1]), [f" {messages[stop - 1]['content']}\n\n"])


@pytest.mark.parametrize("is_default", [False, True], ids=["named", "default"])
def test_tools_their_calls_and_their_results(is_default, tmp_path):
    keys = {"tokenizer_path": PIECES, "chat_template": "" if is_default else material.WITH_TOOLS}
    data, rows = first_row(tmp_path, [{"messages": material.WITH_CALLS, "tools": material.TOOLS}], **keys)
    call = json.dumps(material.CALL["function"], ensure_ascii=False)
    spans = [f"{call}</s>", "We are there.</s>"]
    if is_default:
        spans = [f"<tool_call>{call}</tool_call><|im_end|>", "We are there.<|im_end|>"]
    assert_as_counted(exported(data, tmp_path), material.WITH_CALLS, rows[0], spans, tools=material.TOOLS)
