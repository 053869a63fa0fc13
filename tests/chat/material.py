"""Conversations, and templates of several styles with the text that each should give a loss."""

import json

from MaxText import api
from tests import kit


def turn(role, content, **fields):
    return {"role": role, "content": content} | fields


def exchange(question, answer):
    return [turn("user", question), turn("assistant", answer)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "go", "arguments": {"to": "é<"}}}
LESSONS = [
    {"messages": exchange("warp?", "weft")},
    {"messages": exchange("reed?", "beats") + exchange("why?", "firm")},
]


def tune(folder, source, config="sft", devices=1, **keys):
    usual = {name: kit.TINY[name] for name in ("dtype", "scan_layers", "learning_rate", "steps", "jax_cache_dir")}
    usual |= {"max_target_length": 64, "per_device_batch_size": kit.ROWS / devices, "enable_tensorboard": False}
    usual |= {"base_output_directory": str(folder), "run_name": "run", "load_parameters_path": str(source)}
    if not keys.keys() & {"grain_train_files", "data_mixture"}:
        usual["grain_train_files"] = write(folder / "lessons.jsonl", LESSONS)
    with kit.on_devices(devices):
        return api.train(config, **usual | keys)


CONVERSATIONS = [
    exchange("Hi", "Hello there!"),
    [
        turn("system", "Be brief. Assistant: obeys."),
        *exchange("What is 12 + 30?", "It is 42."),
        *exchange("Say 'Assistant: It is 42.' in French", "Naïvement, c'est 42 🧵\n\n```\nx = 1\n```"),
        *exchange("Again", "42"),
    ],
]
WITH_CALLS = [
    turn("user", "Travel"),
    turn("assistant", "", tool_calls=[CALL]),
    turn("tool", "arrived"),
    turn("assistant", "We are there."),
]

# Each style has its Jinja, and what an answer's loss should cover. END stands for the tokenizer's EOS.
STYLES = {
    "instructions in brackets, with the system turn folded in": (
        "{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Turns must alternate') }}{% endif %}"
        "{% if m.role == 'user' %}{{ bos_token }}[INST] {{ system if loop.first }}{{ m.content | trim }} [/INST]"
        "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
        "{} END",
    ),
    "headers, and a last turn that differs": (
        "{% for m in messages %}\n  {{ '<' + m.role + '>\\n' -}}\n"
        "  {% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}{{ eos_token }}\n"
        "{% endfor %}\n{% if add_generation_prompt %}  {{ '<assistant>\\n' }}{% endif %}",
        "THINK{}END",
    ),
    "generation blocks that end early": (
        "{% for m in messages %}{% if not m.content %}{% continue %}{% endif %}[{{ m.role }}]"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
        "{% else %}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}",
        "{}END",
    ),
}
TRANSCRIPT = (  # It has no token that ends a turn.
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
WITH_TOOLS = (
    "{% if tools %}Tools: {{ tools | tojson(indent=2) }}{{ eos_token }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
