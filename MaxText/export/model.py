"""Writes a trained model for other programs: as a Hugging Face folder, or as parameters alone."""

import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from MaxText import console, storage, tokenizer
from MaxText.errors import Refusal, RunFailure
from MaxText.export import publish
from MaxText.export.adapter import peft_files
from MaxText.interop import hf_config, hf_files, hf_weights
from MaxText.model.build import build_model
from MaxText.model.spec import ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel import hosts, runtime
from MaxText.pyconfig import Config, usage
from MaxText.pyconfig.sections.model import MULTIMODAL
from MaxText.store import orbax_weights, origin, towers
from MaxText.store.checkpoints import CheckpointFolder, Contents
from MaxText.store.origin import Origin
from MaxText.store.run_store import RunStore
from MaxText.store.source import ModelSource
from MaxText.store.tokenizers import tokenizer_if_any
from MaxText.store.weights import initial_params
from MaxText.tokenizer import Tokenizer, hf_export
from MaxText.tokenizer.chat.answers import answer_end_ids
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.prepared import PreparedTokenizer


def export(config: Config) -> epath.Path:
    """Writes the model as a Hugging Face folder at `export_path`, and returns that folder."""
    model = build_model(config, runtime.start(config.runtime))
    target = _export_folder(config.export.export_path)
    encoder = tokenizer_if_any(config)
    source = origin.of_weights(config, encoder)
    fields = hf_config.write_over(config.flat(), model.spec, source.config, _context_length(config, source))
    files = hf_export.files(encoder, config.tokenizer.add_bos, is_export=True) if encoder else {}
    if source.generation_config is not None:
        files[hf_files.GENERATION_CONFIG] = json.dumps(source.generation_config, indent=2).encode()
    usage.report_idle_keys([config.export], {MULTIMODAL: source.towers})
    whole = source.towers if config.export.export_towers else None
    if config.lora.export_adapter:
        files |= peft_files(config, model, fields)
        hosts.from_first(publish.publish, target, None, files)
        console.say(f"exported: the adapters to {target}")
        return target
    tower_files = _tower_files(whole, fields, config) if whole else None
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

    if tower_files:
        tensors = towers.with_towers(tensors, tower_files)
        files |= towers.processor_files(tower_files)
    fields = hf_config.for_file(fields, whole.config if whole else None)
    files[hf_files.CONFIG] = json.dumps(fields, indent=2).encode()
    publish.publish(target, tensors, files)
    console.say(f"exported: {(fields.get('architectures') or [fields['model_type']])[0]} to {target}")
    return target


def _tower_files(whole: towers.Towers, fields: dict[str, Any], config: Config) -> hf_files.Source:
    whole.check_fit(fields)
    found = whole.source(config.data.hf_access_token)
    if found is None:
        raise Refusal(
            f"The towers of this multimodal model were at {whole.location}, which is gone or has changed.\n"
            "Restore it, or set export_towers=false to export the text model alone."
        )
    return found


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
            f"The run has no origin.json, and {source.missing} is gone. If that was a Hugging Face model, "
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


def write_weights(config: Config, model: Transformer, params: Tree, metadata: Mapping[str, Any] = {}) -> None:
    """Writes weights, under MaxText's names, as the run `run_name`. `metadata` joins the checkpoint's own."""
    stored = orbax_weights.as_maxtext_stores(params, model, config.export.force_unroll)
    step = jax.device_put(np.int32(0), model.execution.layout.sharding())
    write_as_new_run(RunStore.named(config.run), config, {"step": step, "params": {"params": stored}}, metadata)


def check_is_free(folder: RunStore) -> None:
    folder.check_is_no_sweep()
    if hosts.from_first(folder.has_checkpoints):
        raise Refusal(f"{folder.path} has checkpoints already, and nothing is overwritten. Choose another name.")


def write_as_new_run(folder: RunStore, config: Config, tree: Tree, metadata: Mapping[str, Any] = {}) -> None:
    """Writes a tree as the only checkpoint of a new run, with the keys and the tokenizer that open it."""
    store = CheckpointFolder(folder.checkpoints, config.checkpoint)
    encoder = tokenizer_if_any(config)
    source = origin.of_weights(config, encoder)
    check_is_free(folder)
    try:
        hosts.from_first(folder.write_config, config)
        hosts.from_first(folder.write, source)
        if source.towers:
            hosts.from_first(source.towers.copy_to, folder, config.data.hf_access_token)
        if encoder:
            hosts.from_first(tokenizer.save, encoder, folder.tokenizer)
        store.clear_leftovers()
        own = {"parameters_of": config.checkpoint.load_parameters_path, "keys_of_parameters": config.flat()}
        store.write(folder.checkpoints / "0", Contents(tree, {}, own | dict(metadata)), on_copied=lambda: None)
    except (OSError, ValueError) as error:
        raise RunFailure(f"{folder.path} cannot be written: {storage.reason(error)}. Check the path.") from None
    console.say(f"parameters: written to {folder.checkpoints / '0' / 'items'}")


def _export_folder(path: str) -> epath.Path:
    if not path:
        raise Refusal("export needs a folder to write to, on a disk or in a bucket. Add export_path=FOLDER.")
    target = storage.locate(path if storage.is_remote(path) else os.path.realpath(os.path.expanduser(path)))
    hosts.from_first(publish.check_is_free, target)
    return target
