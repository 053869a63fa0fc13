"""Where an answer ends, how long a conversation may be, and in which type it is computed."""

import io
import json

import numpy as np
import pytest

from MaxText import api, tokenizer
from MaxText.inference.chat import Chat
from MaxText.tokenizer.chat.choice import with_named_template
from MaxText.tokenizer.prepared import PreparedTokenizer
from tests import kit
from tests.interop import folders
from tests.interop.folders import EMBEDDING, HEAD, TOKENS, WIDTH
from tests.serving.test_app import ask, serving

SPECIALS = ["<|start|>", "<|channel|>", "<|message|>", "<|final|>", "<|end|>", "<|return|>"]
START, CHANNEL, MESSAGE, FINAL, END, RETURN = range(10, 16)
# As in gpt-oss, <|end|> closes the reasoning and all turns but the last. FINAL stands for the header of an answer.
REASONING = (
    "{% for m in messages %}{% if m.role == 'user' %}<|start|>w3<|message|>{{ m.content }}<|end|>{% else %}"
    "{{ raise_exception('An answer has a channel') if '<|channel|>' in m.content }}"
    "{% if m.thinking %}<|start|>w4<|channel|>w5<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>w4FINAL{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}{% endfor %}"
    "{{ '<|start|>w4' if add_generation_prompt }}"
)
ECHO = "{% for m in messages %}{{ m.content }} </s> {% endfor %}{{ 'w4' if add_generation_prompt }}"
QUESTION = [{"role": "user", "content": "w9"}]


def scripted(folder, script, template, **fields):
    """Writes a model that follows each token of `script` by the next, whatever came before."""
    tensors = {name: np.zeros_like(tensor) for name, tensor in folders.tensors().items()}
    tensors["model.norm.weight"][:] = 1
    tensors[EMBEDDING][:WIDTH] = np.eye(WIDTH)
    tensors[HEAD][script[1:], script[:-1]] = 1
    words = folders.words()
    for token, name in enumerate(SPECIALS, START):
        words["model"]["vocab"][name] = words["model"]["vocab"].pop(f"w{token}")
        words["added_tokens"].append(words["added_tokens"][0] | {"id": token, "content": name})
    files = {"model.safetensors": tensors, "tokenizer.json": words, "chat_template.jinja": template}
    files["tokenizer_config.json"] = {"eos_token": "<|return|>"}
    return folders.write(folder, files, **{"eos_token_id": RETURN} | fields)


def reasoner(folder):
    script = [4, CHANNEL, 5, MESSAGE, 6, END, FINAL, 7, RETURN]
    return scripted(folder, script, REASONING.replace("FINAL", "<|final|>"))


def test_a_model_goes_on_to_its_answer_after_its_reasoning(tmp_path):
    assert folders.load(reasoner(tmp_path)).chat(QUESTION).split() == ["w7"]


def test_reasoning_is_told_from_the_answer_by_the_templates_own_header(tmp_path):
    template = REASONING.replace("FINAL", "<|channel|>final<|message|>")
    config = kit.config(tokenizer_path=str(reasoner(tmp_path)), chat_template=template)
    inner = with_named_template(config, tokenizer.load(config.tokenizer))
    chat = Chat.for_tokenizer(PreparedTokenizer(inner, config.tokenizer), [])
    turn = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant<|channel|>final<|message|>Four."
    assert chat.parts(turn) == ("Add them.", "Four.")
    assert (chat.stop_tokens.special, chat.stops) == ({RETURN}, ["<|end|><|start|>w3<|message|>"])


@pytest.mark.slow
def test_the_token_after_reasoning_is_no_stop_token_of_an_export(tmp_path, monkeypatch, capsys):
    keys = folders.tuning_keys(tmp_path, reasoner(tmp_path / "in"), use_sft=True, learning_rate=0)
    keys["grain_train_files"].write_text(json.dumps({"prompt": "w9", "completion": "w7"}) + "\n")
    folders.run("train", **keys)
    assert folders.read(folders.export(tmp_path / "run", tmp_path / "a") / "config.json")["eos_token_id"] == RETURN

    # The last release stored it as one.
    stored = {"format": 1, "context_length": 8192, "config": folders.CONFIG | {"eos_token_id": [RETURN, END]}}
    folders.write_files(tmp_path / "run", {"origin.json": stored | {"generation_config": None, "missing": ""}})
    assert folders.read(folders.export(tmp_path / "run", tmp_path / "b") / "config.json")["eos_token_id"] == [RETURN]
    monkeypatch.setattr("sys.stdin", io.StringIO("w9\nw9\n"))
    folders.run("chat", load_parameters_path=tmp_path / "run")
    assert capsys.readouterr().out.count("<|end|> <|final|> w7\n") == 2


@pytest.mark.slow
def test_a_model_that_was_tuned_on_short_sequences_keeps_its_context(tmp_path):
    source = scripted(tmp_path / "in", [4, 7, RETURN], ECHO, max_position_embeddings=4000)
    folders.run("train", **folders.tuning_keys(tmp_path, source, learning_rate=0, max_target_length=32))
    long_question = [{"role": "user", "content": "w9 " * 50}]
    assert folders.load(tmp_path / "run").chat(long_question) == "w7"
    with serving(tmp_path / "run") as server:
        assert json.loads(ask(server, path="/v1/models")[1])["data"][0]["max_model_len"] == 4000
        answer = ask(server, {"messages": long_question, "temperature": 0}, "/v1/chat/completions")[1]
        assert json.loads(answer)["choices"][0]["message"]["content"] == "w7"


def test_chat_names_the_limit_that_was_met_and_outlives_a_turn_that_is_too_long(tmp_path, monkeypatch, capsys):
    source = scripted(tmp_path, [4, 7, 7], ECHO)
    monkeypatch.setattr("sys.stdin", io.StringIO("w9 " * 20 + "\nw9\n"))
    folders.run("chat", 2, load_parameters_path=source, max_target_length=8)
    output, errors = capsys.readouterr()
    assert output.endswith("w7 w7 w7 w7 w7 w7\n")
    assert "the end of the context of 8 tokens" in errors and "max_new_tokens" not in errors
    folders.run("chat", load_parameters_path=source, prompt="w9", max_new_tokens=2)
    assert "cut at max_new_tokens=2" in capsys.readouterr().err


@pytest.mark.slow
def test_eval_asks_its_prompts_as_turns_under_use_chat_template(tmp_path, capsys):
    source = scripted(tmp_path, [4, 7, RETURN], ECHO)
    with kit.on_devices(1):
        api.evaluate(source, eval_prompts=["w9"], max_new_tokens=1, use_chat_template=True)
    assert "'w9' -> ' w7'" in capsys.readouterr().out


def test_float32_weights_are_computed_in_float32_on_a_cpu(tmp_path):
    source = folders.write(tmp_path)
    np.testing.assert_array_equal(kit.load(source).logits(TOKENS), kit.load(source, dtype="float32").logits(TOKENS))
