"""The teacher of `distill_teacher_path`: its keys, its tokenizer, and a digest that tells whether it is the same."""

import dataclasses
import json
from typing import Any

import xxhash

from MaxText import storage, tokenizer
from MaxText.errors import Refusal
from MaxText.interop import hf_files
from MaxText.pyconfig import Config
from MaxText.pyconfig.files import defaults
from MaxText.store import adapters, integrity, trees
from MaxText.store.implied_keys import config_for_teacher, keys_of_weights, of_sections
from MaxText.store.source import ModelSource
from MaxText.store.tokenizers import tokenizer_if_any
from MaxText.tokenizer import Tokenizer

_SAMPLES = 64  # Of each file of weights. Any training changes nearly every byte.
_SAMPLE_BYTES = 2**16


def teacher_config(config: Config) -> Config:
    """Returns the keys that open the teacher as `load_parameters_path`, on the run's mesh and in its compute type."""
    own = _naming_teacher(config)
    weight_dtype = "bfloat16" if config.precision.dtype == "bfloat16" else "float32"
    return config_for_teacher(own, own.checkpoint.load_parameters_path).replace(weight_dtype=weight_dtype)


def text_keys(config: Config) -> dict[str, Any]:
    """Returns the keys with which a student reads text as its teacher does. Empty if that has no tokenizer."""
    own = _with_tokenizer(config)
    source = ModelSource.of(own)
    keys = own.flat("tokenizer") | {"vocab_size": own.model.vocab_size}
    if source.home and source.has_kept_tokenizer:
        return keys | {"tokenizer_path": str(source.home.tokenizer)}
    return keys if tokenizer.is_named(own.tokenizer) else {}


def check_tokenizer(config: Config, students: Tokenizer | None) -> None:
    """Refuses a teacher to whom the student's ids mean other text. Where either has no tokenizer, that is unknown."""
    path = config.distillation.distill_teacher_path
    own = _with_tokenizer(config)
    if not tokenizer.have_same_ids(students, tokenizer_if_any(own)):
        raise Refusal(
            f"The teacher {path} has another tokenizer than this run, so its logits are for other tokens.\n"
            "Leave the tokenizer's keys out, and the run takes the teacher's."
        )
    used = students.vocab_size if students else config.model.vocab_size
    if own.model.vocab_size < used and not (students and tokenizer_if_any(own)):
        raise Refusal(
            f"The teacher {path} knows {own.model.vocab_size} token ids, but the run has {used}. "
            "Train with the teacher's tokenizer and vocab_size."
        )


def digest_of_teacher(config: Config) -> str:
    """Returns a digest of the teacher's files, wherever they lie. No weight is loaded."""
    own = _naming_teacher(config)
    source = ModelSource.of(own)
    parts = [own.checkpoint.use_ema, _digest_of_source(source)]
    if adapter := adapters.named_in(own):
        parts.append(_digest_of_files(adapter))
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def _naming_teacher(config: Config) -> Config:
    """Nothing that the user has set for the student's weights, tokenizer or template holds for the teacher."""
    usual = of_sections(defaults(), "checkpoint", "lora", "tokenizer", "chat", "distillation")
    path = config.distillation.distill_teacher_path
    own = config.replace(**usual | {"load_parameters_path": path, "run_name": "", "frozen_weight_dtype": ""})
    own = dataclasses.replace(own, given=own.given - usual.keys())
    return own.replace(**adapters.keys_naming_base(own, first_start={}))


def _with_tokenizer(config: Config) -> Config:
    own = teacher_config(config)
    return own.replace(**of_sections(keys_of_weights(ModelSource.of(own), own), "tokenizer"))


def _digest_of_source(source: ModelSource) -> str:
    if source.hf:
        return _digest_of_files(source.hf)
    checkpoint = source.lone_checkpoint
    if source.run and source.is_whole_run:
        saved = [source.run.checkpoints / str(step) for step in trees.saved_steps(source.run.checkpoints)]
        checkpoint = next(filter(integrity.is_complete, reversed(saved)), None)
    elif source.run:
        checkpoint = storage.locate(source.path.rstrip("/").removesuffix("/items"))
    if checkpoint is None or not integrity.is_complete(checkpoint):
        raise Refusal(f"The teacher {source.path} is neither a run, a checkpoint nor a Hugging Face model. Check it.")
    return xxhash.xxh3_128_hexdigest(storage.read(checkpoint / integrity.CHECKSUMS))


def _digest_of_files(model: hf_files.Source) -> str:
    """A model on the hub is known by its commit. Of any other, the configs count, and samples of the weights."""
    if model.location.startswith("hf://"):
        named = model.file(hf_files.CONFIG) or model.file(hf_files.ADAPTER_CONFIG)
        if named is None:
            raise Refusal(f"The teacher {model.location} is neither here nor on the hub. Check it.")
        return named.parent.name
    digest = xxhash.xxh3_128()
    for file in sorted(storage.children(storage.locate(model.location))):
        if file.name in (hf_files.CONFIG, hf_files.ADAPTER_CONFIG):
            digest.update(storage.read(file))
        elif file.name.endswith(".safetensors"):
            size, _ = storage.stat(str(file))
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(storage.read_range(str(file), start, min(start + _SAMPLE_BYTES, size)))
    return digest.hexdigest()
