"""Templates that lay out calls and reasoning as well-known ones do, and a tokenizer with their tokens."""

import json

import numpy as np

from MaxText.tokenizer import hf_json
from tests.chat import material
from tests.data import samples

SPECIALS = ["<bos>", "<eos>", "<|user|>", "<|assistant|>", "<|observation|>", "<|end|>", "<|call|>", "<|return|>"]
_TOOLS = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
_PROMPT = "{{ '<|assistant|>' if add_generation_prompt }}"
_LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)

# It writes arguments and results with tojson, and drops the reasoning before the last question.
LIKE_QWEN3 = (
    _TOOLS + _LAST_QUESTION + "{% for m in messages %}{% if m.role != 'assistant' %}{{ m.role[0] }}:{{ m.content }}"
    "{% else %}<|assistant|>"
    "{% set thought = m.reasoning_content or m.content.rpartition('</think>')[0].replace('<think>', '') %}"
    "{% if thought and loop.index0 > ns.last %}<think>{{ thought }}</think>{% endif %}"
    "{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments | tojson }}){% endfor %}"
    "{% endif %}<eos>{% endfor %}" + _PROMPT
)
# It joins the arguments as text, sees calls only where content is none, and has no header after a result.
LIKE_DEEPSEEK = (
    "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}"
    "{% elif m.role == 'tool' %}[result]{{ m.content }}[/result]"
    "{% elif m.content is none %}<|assistant|>{% for c in m.tool_calls %}"
    "{{ '(' + c.type + ' ' + c.function.name + ' ' + c.function.arguments + ')' }}{% endfor %}<eos>"
    "{% else %}{{ '<|assistant|>' if loop.previtem.role != 'tool' }}{{ m.content }}<eos>{% endif %}{% endfor %}"
    + _PROMPT
)
# Nothing ends a turn but the header of the next.
LIKE_GLM = (
    _TOOLS + "{% for m in messages %}<|{{ m.role if m.role != 'tool' else 'observation' }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}"
    "{% for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}</call>{% endfor %}"
    "{% endfor %}" + _PROMPT
)
# Reasoning is in `thinking` and ends with a token of its own. Only a turn's first call is written.
LIKE_GPT_OSS = (
    _TOOLS + "{% for m in messages %}{% if m.role != 'assistant' %}{{ m.role[0] }}:{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking and loop.last %}<|assistant|>analysis:{{ m.thinking }}<|end|>{% endif %}<|assistant|>"
    "{% if m.tool_calls %}to={{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}"
    "<|call|>{% else %}final:{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}{% endif %}"
    "{% endfor %}" + _PROMPT
)
# It knows neither tools, nor calls, nor their results, nor reasoning.
LIKE_PHI3 = (
    "{% for m in messages if m.role in ('system', 'user', 'assistant') %}<|{{ m.role }}|>{{ m.content }}<|end|>"
    "{% endfor %}{{ '<|assistant|>' if add_generation_prompt else '<eos>' }}"
)


def write_tokenizer(folder):
    """Returns the folder of a tokenizer that has the bytes and `SPECIALS`."""
    printable = [chr(byte) for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
    alphabet = printable + [chr(256 + rank) for rank in range(256 - len(printable))]
    spec = {
        "version": "1.0",
        "added_tokens": [hf_json.added_token(name, special=True) | {"id": i} for i, name in enumerate(SPECIALS, 256)],
        "pre_tokenizer": hf_json.byte_level(use_regex=True),
        "decoder": hf_json.byte_level(use_regex=True),
        "model": {"type": "BPE", "vocab": {letter: i for i, letter in enumerate(alphabet)}, "merges": []},
    }
    (folder / "tokenizer").mkdir(exist_ok=True)
    (folder / "tokenizer" / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer" / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<bos>", "eos_token": "<eos>"})
    )
    return str(folder / "tokenizer")


def rows(data):
    """Returns the text of each document in its order, with «...» around the tokens that have a loss."""
    names = {token: name for name, token in data.tokenizer.specials().items()}
    texts = []
    for batch in samples.until_the_end(data.train):
        for row in range(len(batch.inputs)):
            slots = np.flatnonzero(batch.segment_ids[row])
            for own in np.split(slots, np.flatnonzero(batch.positions[row, slots] == 0))[1:]:
                ids = [int(batch.inputs[row, own[0]]), *batch.targets[row, own].tolist()]
                pieces = data.tokenizer.pieces() | names
                spelled = [piece if isinstance(piece, bytes) else piece.encode() for piece in map(pieces.get, ids)]
                edges = np.diff([0, 0, *batch.loss_weights[row, own], 0])
                marks = [{1: "«", -1: "»"}.get(edge, "").encode() for edge in edges]
                texts.append(
                    b"".join(mark + piece for mark, piece in zip(marks, [*spelled, b""], strict=True)).decode()
                )
    return texts


def read(folder, records=None, **keys):
    """Returns the `rows` of SFT, or of whatever `keys` say, on some records or on the files that `keys` name."""
    usual = {"tokenizer_path": keys.get("tokenizer_path") or write_tokenizer(folder), "vocab_size": 4200}
    usual |= {"use_sft": not keys.get("use_dpo"), "max_target_length": 400, "num_epoch": 1}
    usual |= {"enable_data_shuffling": False, "packing": False}
    if records is not None:
        usual["grain_train_files"] = material.write(folder / "records.jsonl", records)
    return rows(samples.data(folder, **usual | keys))
