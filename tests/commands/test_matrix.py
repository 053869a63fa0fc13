"""Every command, on every kind of model, opened in every way.

For each kind, one model is tuned with adapters, and then stored in all the other forms. They must all agree with
the losses that its training logged, and with its logits. CI takes a seeded slice.
"""

import functools
import io
import json
import random
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

from tests import kit
from tests.chat import material
from tests.interop import folders
from tests.serving.test_app import ask, serving

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
LATENT = {"attention_type": "mla", "base_num_kv_heads": 4, "head_dim": 128, "q_lora_rank": 16, "kv_lora_rank": 16}
LATENT |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12}
ROUTED = {"first_num_dense_layers": 1, "base_moe_mlp_dim": 16, "routed_score_func": "sigmoid", "routed_bias": True}
DELTA = {"gdn_num_key_heads": 2, "gdn_num_value_heads": 2, "gdn_key_head_dim": 8, "gdn_value_head_dim": 8}
DELTA |= {"token_mixers": ["gated_delta_net", "attention"], "base_moe_mlp_dim": 16, "base_shared_mlp_dim": 16}
KINDS = {
    "dense": {"decoder_block": "llama2"},
    "moe": {"decoder_block": "mixtral"} | EXPERTS,
    "mla": {"decoder_block": "deepseek"} | EXPERTS | LATENT | ROUTED,
    "hybrid": {"decoder_block": "qwen3_next"} | EXPERTS | DELTA,
}
FORMS = ["lora_run", "lone_lora_checkpoint", "adapter", "hugging_face", "run", "lone_checkpoint"]
LENGTH = 64
QUESTION = "warp?"
NEW_TOKENS = 6
LESSONS = [{"messages": material.exchange(*pair)} for pair in ((QUESTION, "weft"), ("reed?", "beats"))]


class Stored:
    """One model in each of its forms, which are made when they are first asked for."""

    def __init__(self, kind, folder):
        self.folder = folder
        self.texts = kit.write_corpus(folder / "corpus.jsonl", 6)
        self.lessons = material.write(folder / "short.jsonl", LESSONS)
        keys = {"grain_train_files": str(folder / "corpus.jsonl"), "max_target_length": LENGTH, "vocab_size": 258}
        base = kit.train(folder, run_name="base", steps=2, **keys, **KINDS[kind]).folder
        data = {"grain_train_files": self.lessons, "grain_eval_files": self.lessons, "eval_interval": 3}
        adapters = {"enable_lora": True, "lora_rank": 2, "learning_rate": 0.05, "warmup_steps": 0}
        self.lora_run = Path(material.tune(folder, base, run_name="lora", steps=3, **adapters, **data).folder)
        self.logged_loss = kit.metric(self.lora_run, "eval/avg_loss")[-1][1]
        self.model = kit.load(self.lora_run)
        assert np.abs(self.model.logits([[1, 2]]) - kit.load(base).logits([[1, 2]])).max() > 0.1

    @functools.cached_property
    def lone_lora_checkpoint(self):
        (frozen,) = (self.lora_run / "checkpoints").glob("frozen-*")  # A run keeps those weights once for all steps.
        shutil.copytree(frozen, self.folder / "copies" / frozen.name)
        return shutil.copytree(self.lora_run / "checkpoints" / "2", self.folder / "copies" / "lora")

    @functools.cached_property
    def adapter(self):
        return folders.export(self.lora_run, self.folder / "adapter", export_adapter=True)

    @functools.cached_property
    def hugging_face(self):
        return folders.export(self.lora_run, self.folder / "merged")

    @functools.cached_property
    def run(self):
        keys = {"grain_train_files": self.lessons, "steps": 1, "learning_rate": 0}
        return Path(material.tune(self.folder, self.lora_run, run_name="whole", **keys).folder)

    @functools.cached_property
    def lone_checkpoint(self):
        return shutil.copytree(self.run / "checkpoints" / "0", self.folder / "copies" / "whole")

    @functools.cached_property
    def expected(self):
        """What follows from the logits of the run. A token is a byte, 256 is BOS, and 257 is EOS."""
        losses = []
        for text in self.texts:
            ids = [256, *text.encode(), 257]
            logits = self.model.logits([ids[:-1] + [0] * (LENGTH + 1 - len(ids))])[0, : len(ids) - 1].astype(np.float64)
            losses += list(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), ids[1:]])
        return types.SimpleNamespace(
            loss=np.mean(losses),
            completion=self.model.generate(QUESTION, NEW_TOKENS)[0],
            answer=self.model.chat([material.turn("user", QUESTION)], NEW_TOKENS),
        )

    def loss_of(self, source, folder):
        sets = [{"name": "woven", "files": str(self.folder / "corpus.jsonl")}]
        folders.run("eval", load_parameters_path=source, eval_sets=sets, eval_output_file=folder / "sets.json")
        return folders.read(folder / "sets.json")["eval/woven/loss"]


def check_eval(stored, source, folder, capsys, monkeypatch):
    assert stored.loss_of(source, folder) == pytest.approx(stored.expected.loss, rel=2e-5)
    chats = {"grain_eval_files": stored.lessons, "use_chat_template": True}
    folders.run("eval", load_parameters_path=source, eval_output_file=folder / "chats.json", **chats)
    assert folders.read(folder / "chats.json")["eval/avg_loss"] == pytest.approx(stored.logged_loss, rel=2e-5)


def check_decode(stored, source, folder, capsys, monkeypatch):
    folders.run("decode", load_parameters_path=source, prompt=QUESTION, max_new_tokens=NEW_TOKENS)
    assert f"-> `{stored.expected.completion}`" in capsys.readouterr().out


def check_chat(stored, source, folder, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{QUESTION}\n"))
    folders.run("chat", load_parameters_path=source, max_new_tokens=NEW_TOKENS)
    assert capsys.readouterr().out.endswith(f"\n{stored.expected.answer}\n")


def check_serve(stored, source, folder, capsys, monkeypatch):
    greedy = {"temperature": 0, "max_tokens": NEW_TOKENS}
    with serving(source) as server:
        completion = json.loads(ask(server, greedy | {"prompt": QUESTION})[1])
        answer = json.loads(
            ask(server, greedy | {"messages": [material.turn("user", QUESTION)]}, "/v1/chat/completions")[1]
        )
    assert completion["choices"][0]["text"] == stored.expected.completion
    assert answer["choices"][0]["message"]["content"] == stored.expected.answer


def check_export(stored, source, folder, capsys, monkeypatch):
    target = folders.export(source, folder / "out")
    assert stored.loss_of(target, folder) == pytest.approx(stored.expected.loss, rel=2e-5)
    assert folders.read(target / "config.json") == folders.read(stored.hugging_face / "config.json")
    assert (target / "chat_template.jinja").read_text() == (stored.hugging_face / "chat_template.jinja").read_text()


def check_average(stored, source, folder, capsys, monkeypatch):
    other = stored.adapter if source in (stored.lora_run, stored.hugging_face) else stored.hugging_face
    folders.run("average", average_checkpoints=[str(other), str(source)], base_output_directory=folder, run_name="mean")
    assert stored.loss_of(folder / "mean", folder) == pytest.approx(stored.expected.loss, rel=2e-5)


def check_grow(stored, source, folder, capsys, monkeypatch):
    larger = {"base_num_decoder_layers": 3, "base_emb_dim": 48}
    folders.run("grow", load_parameters_path=source, base_output_directory=folder, run_name="big", **larger)
    assert stored.loss_of(folder / "big", folder) == pytest.approx(stored.expected.loss, rel=2e-5)


def check_report(stored, source, folder, capsys, monkeypatch):
    has_history = (source / "metrics.jsonl").exists()
    folders.run("report", 0 if has_history else 2, report_runs=[str(source)], report_path=folder / "report.html")
    if has_history:
        assert "<svg" in (folder / "report.html").read_text()
    else:
        assert "There is no run in" in capsys.readouterr().err


def check_inspect_data(stored, source, folder, capsys, monkeypatch):
    keys = {"grain_train_files": stored.lessons, "use_sft": True, "max_target_length": LENGTH, "packing": False}
    keys |= {"enable_data_shuffling": False, "base_output_directory": folder, "batches_file": folder / "rows.jsonl"}
    folders.run("inspect_data", load_parameters_path=source, steps=1, **keys)
    row = json.loads((folder / "rows.jsonl").read_text().splitlines()[0])
    assert [token for token, weight in zip(row["targets"], row["loss_weights"], strict=True) if weight] == [
        *b"weft",
        257,
    ]


CHECKS = {name.removeprefix("check_"): check for name, check in list(globals().items()) if name.startswith("check_")}


def cases():
    """The slice has one kind. Each form comes with `eval`, and each other command with one form."""
    forms = random.Random(0).sample(FORMS * 2, len(CHECKS))
    in_slice = {*zip(CHECKS, forms, strict=True), *(("eval", form) for form in FORMS)}
    for kind in KINDS:
        for form in FORMS:
            for command in CHECKS:
                mark = pytest.mark.slow if kind == "moe" and (command, form) in in_slice else pytest.mark.exhaustive
                yield pytest.param(kind, form, command, marks=mark)


@pytest.fixture(scope="module")
def stored_as(tmp_path_factory):
    return functools.lru_cache(1)(lambda kind: Stored(kind, tmp_path_factory.mktemp(kind)))


@pytest.mark.parametrize(("kind", "form", "command"), list(cases()))
def test_all_forms_of_a_model_give_one_result(kind, form, command, stored_as, tmp_path, capsys, monkeypatch):
    stored = stored_as(kind)
    source = getattr(stored, form)
    assert stored.expected.completion and stored.expected.answer
    capsys.readouterr()
    CHECKS[command](stored, source, tmp_path, capsys, monkeypatch)
