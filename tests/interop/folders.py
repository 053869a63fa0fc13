"""Tiny Hugging Face folders written by hand, and the commands that the tests run on them."""

import io
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
import sentencepiece

from MaxText import cli
from tests import kit

WIDTH = 16
VOCAB_SIZE = 384
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8192,
    "eos_token_id": 1,
}
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
TOKENS = [[5, 6, 7, 200]]
TEXTS = ["def weave(self):\n    return 1234  # naïve 織", " the  loom ", "The reed's thread"]


def tensors(seed=0, vocab_size=VOCAB_SIZE):
    """Returns random weights for `CONFIG`."""
    shapes = {EMBEDDING: (vocab_size, WIDTH), HEAD: (vocab_size, WIDTH), "model.norm.weight": (WIDTH,)}
    layer = {f"self_attn.{kind}_proj": (WIDTH, WIDTH) for kind in "qkvo"}
    layer |= {"mlp.gate_proj": (32, WIDTH), "mlp.up_proj": (32, WIDTH), "mlp.down_proj": (WIDTH, 32)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes |= {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def words(size=VOCAB_SIZE):
    """Returns a tokenizer.json whose token n is the word wN, after BOS and EOS."""
    names = ["<s>", "</s>", *(f"w{n}" for n in range(2, size))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": name} | flags for i, name in enumerate(names[:2])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {name: i for i, name in enumerate(names)}, "unk_token": "w2"},
    }


def sentencepiece_model(**options):
    """Returns a tokenizer.model. Without options it is SentencePiece's default, a Unigram that normalizes text."""
    model = io.BytesIO()
    options = {"vocab_size": 320, "hard_vocab_limit": False, "byte_fallback": True, "minloglevel": 2} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS * 9), model_writer=model, **options)
    return model.getvalue()


def write_files(folder, files):
    """Writes bytes, text, JSON values or tensors, by their file names. None writes nothing."""
    for name, content in files.items():
        path = Path(folder) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            continue
        if name.endswith(".safetensors"):
            safetensors.numpy.save_file(content, path, {"format": "pt"})
        elif isinstance(content, bytes):
            path.write_bytes(content)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return Path(folder)


def write(folder, files=(), **fields):
    """Writes a whole model. `files` replace its files, and `fields` those of its config."""
    usual = {
        "config.json": CONFIG | fields,
        "model.safetensors": tensors(),
        "tokenizer.json": words(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"},
    }
    return write_files(folder, usual | dict(files))


def read(path):
    return safetensors.numpy.load_file(path) if path.suffix == ".safetensors" else json.loads(path.read_text())


def load(source, **keys):
    return kit.load(source, **{"dtype": "float32"} | keys)


def run(command, exit_code=0, devices=1, config="base.yml", **keys):
    arguments = kit.arguments({"jax_cache_dir": kit.JAX_CACHE} | keys)
    with kit.on_devices(devices):
        assert cli.main([command, str(config), *arguments]) == exit_code


def export(source, target, **keys):
    run("export", load_parameters_path=source, export_path=target, **keys)
    return target


def tuning_keys(folder, source, text="w5 w6 w7", **keys):
    """Returns keys that tune `source` on one document, as the run `folder/run`."""
    corpus = write_files(folder, {"corpus.jsonl": json.dumps({"text": text}) + "\n"}) / "corpus.jsonl"
    usual = {"base_output_directory": folder, "run_name": "run", "grain_train_files": corpus, "steps": 1}
    usual |= {"max_target_length": 32, "per_device_batch_size": 1, "dtype": "float32", "scan_layers": True}
    return usual | {"load_parameters_path": source, "enable_tensorboard": False} | keys


def first_document(folder, source, text, **keys):
    """Returns the ids that training would get for a text."""
    batches = Path(folder) / "batches.jsonl"
    run("inspect_data", **tuning_keys(folder, source, text, batches_file=batches, packing=False, **keys))
    row = json.loads(batches.read_text().splitlines()[0])
    return [row["inputs"][0], *row["targets"][: int(sum(row["loss_weights"]))]]
