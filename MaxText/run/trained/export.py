"""Writes a trained model for other programs: as a Hugging Face folder, or as parameters alone."""

import contextlib
import json
import os

import jax
import numpy as np
from etils import epath

from MaxText import console, storage, tokenizer
from MaxText.errors import Refusal, RunFailure
from MaxText.inference.chat import answer_end_ids
from MaxText.interop import hf_carry, hf_config, hf_files, hf_weights, orbax_weights, publish
from MaxText.model.spec import ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel import hosts, runtime
from MaxText.pyconfig import Config
from MaxText.run import origin
from MaxText.run.execution import build_model
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.tokenizer import tokenizer_of_trained
from MaxText.run.origin import Origin
from MaxText.run.source import ModelSource
from MaxText.run.trained.export_adapter import peft_files
from MaxText.run.weights import initial_params
from MaxText.store import trees
from MaxText.store.checkpoints import CheckpointFolder, Contents
from MaxText.tokenizer import Tokenizer, hf_export
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.prepared import PreparedTokenizer


def export(config: Config) -> epath.Path:
    """Writes the model as a Hugging Face folder at `export_path`, and returns that folder."""
    model = build_model(config, runtime.start(config.runtime))
    target = _export_folder(config.export.export_path)
    encoder = tokenizer_if_any(config)
    source = origin.of_weights(config, encoder)
    fields = hf_carry.write(config.flat(), model.spec, source.config, _context_length(config, source))
    files = hf_export.files(encoder, config.tokenizer.add_bos, is_export=True) if encoder else {}
    if source.generation_config is not None:
        files[hf_files.GENERATION_CONFIG] = json.dumps(source.generation_config, indent=2).encode()
    if config.lora.export_adapter:
        files |= peft_files(config, model, fields)
        hosts.from_first(publish.publish, target, None, files)
        console.say(f"exported: the adapters to {target}")
        return target
    params = initial_params(config, model)
    _tell_what_is_left_out(model.spec, encoder, source)
    if not source.config:
        fields["bos_token_id"] = encoder.bos_id if encoder else None
        fields["eos_token_id"] = _stop_ids(encoder) if encoder else None
        fields["pad_token_id"] = None
    fields |= dict.fromkeys(("dtype", "torch_dtype"), config.precision.weight_dtype)
    tensors = hf_weights.tensors(params, model, hf_config.read(fields))
    if not hosts.is_first():
        for _ in tensors:  # The first host needs this one's shards of each.
            pass
        return target

    files[hf_files.CONFIG] = json.dumps(fields, indent=2).encode()
    publish.publish(target, tensors, files)
    console.say(f"exported: {fields['architectures'][0]} to {target}")
    return target


def _stop_ids(encoder: PreparedTokenizer) -> int | list[int] | None:
    """Returns EOS, and for a chat model the tokens that end a turn as well."""
    template = ChatTemplate.of(encoder)
    ends = answer_end_ids(ChatEncoder(encoder, template)) if template else []
    ends = [token for token in ends if token != encoder.eos_id]
    if not ends:
        return encoder.eos_id
    return ends if encoder.eos_id is None else [encoder.eos_id, *ends]


def _context_length(config: Config, source: Origin) -> int:
    """Returns the context to state. `max_target_length` can lengthen it, but cannot shorten what the weights had."""
    length = config.batch.max_target_length
    if not source.context_length:
        return length
    if "max_target_length" not in config.given:
        return source.context_length
    saved = ModelSource.of(config).keys
    is_chosen_for_export = saved and not source.config and length != saved["max_target_length"]
    return length if is_chosen_for_export else max(length, source.context_length)


def _tell_what_is_left_out(spec: ModelSpec, encoder: Tokenizer | None, source: Origin) -> None:
    if source.missing:
        console.warn(
            f"The run began before origins were kept, and {source.missing} is gone. If that was a Hugging Face model, "
            "copy its context length, generation_config.json and chat template by hand."
        )
    if spec.mtp_depths:
        console.say("note: the multi-token prediction module is left out; the logits do not depend on it.")
    if any(block.moe and block.moe.capacity_factor for block in spec.blocks):
        console.warn("transformers has no capacity_factor: the exported model drops no token.")
    if not encoder:
        console.warn("The model has no tokenizer, so none is written. Set tokenizer_path to add one.")


def write_parameters(config: Config) -> None:
    """Writes the weights of `load_parameters_path` as the run `run_name`."""
    model = build_model(config, runtime.start(config.runtime))
    write_weights(config, model, initial_params(config, model))


def write_weights(config: Config, model: Transformer, params: Tree) -> None:
    """Writes weights, under MaxText's names, as the run `run_name`."""
    stored = orbax_weights.as_maxtext_stores(params, model, config.export.force_unroll)
    step = jax.device_put(np.int32(0), model.execution.layout.sharding())
    write_as_new_run(RunFolder.named(config.run), config, {"step": step, "params": {"params": stored}})


def check_is_free(folder: RunFolder) -> None:
    if hosts.from_first(trees.has_steps, folder.checkpoints):
        raise Refusal(f"{folder.path} has checkpoints already, and nothing is overwritten. Choose another name.")


def write_as_new_run(folder: RunFolder, config: Config, tree: Tree) -> None:
    """Writes a tree as the only checkpoint of a new run, with the keys and the tokenizer that open it."""
    store = CheckpointFolder(folder.checkpoints, config.checkpoint)
    encoder = tokenizer_if_any(config)
    source = origin.of_weights(config, encoder)
    check_is_free(folder)
    try:
        hosts.from_first(folder.write_config, config)
        hosts.from_first(source.write, folder.path)
        if encoder:
            hosts.from_first(tokenizer.save, encoder, folder.tokenizer)
        store.clear_leftovers()
        metadata = {"parameters_of": config.checkpoint.load_parameters_path, "keys_of_parameters": config.flat()}
        store.write(folder.checkpoints / "0", Contents(tree, {}, metadata), on_copied=lambda: None)
    except (OSError, ValueError) as error:
        raise RunFailure(f"{folder.path} cannot be written: {storage.reason(error)}. Check the path.") from None
    console.say(f"parameters: written to {folder.checkpoints / '0' / 'items'}")


def _export_folder(path: str) -> epath.Path:
    if not path:
        raise Refusal("export needs a folder to write to, on a disk or in a bucket. Add export_path=FOLDER.")
    target = storage.locate(path if storage.is_remote(path) else os.path.realpath(os.path.expanduser(path)))
    hosts.from_first(publish.check_is_free, target)
    return target


def tokenizer_if_any(config: Config) -> PreparedTokenizer | None:
    """Returns the tokenizer that the keys name or that the weights come with. Weights may have none."""
    source = ModelSource.of(config)
    run = source.run
    if not source.has_kept_tokenizer and not tokenizer.is_named(config.tokenizer):
        return None
    encoder = tokenizer_of_trained(config)
    if run and not run.origin.exists() and not tokenizer.is_named(config.tokenizer):
        return _from_its_first_files(encoder, run, config)
    return encoder


def _from_its_first_files(kept: PreparedTokenizer, run: RunFolder, config: Config) -> PreparedTokenizer:
    """Version 0.1.0 kept no chat template, so the tokenizer is read again where the run found it, if it is the same."""
    location = run.saved_keys()["tokenizer_path"]
    if kept.kind != "huggingface" or not location:
        return kept
    keys = config.tokenizer.model_copy(update={"tokenizer_path": location})
    with contextlib.suppress(Refusal):
        first = tokenizer.load(keys, config.data.hf_access_token)
        if tokenizer.digest(first) == tokenizer.digest(kept):
            return PreparedTokenizer(first, keys)
    console.warn(f"{location} no longer gives the run's tokenizer, so a chat template that was there is not written.")
    return kept
