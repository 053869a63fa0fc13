"""Writes a trained model for other programs: as a Hugging Face folder, or as parameters alone."""

import contextlib
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import numpy as np
from etils import epath
from safetensors import SafetensorError

from MaxText import console, storage, tokenizer
from MaxText.checkpoint import trees
from MaxText.checkpoint.store import Contents, Store
from MaxText.convert import hf_carry, hf_config, hf_files, hf_tokenizer, hf_weights, orbax_weights
from MaxText.errors import Refusal, RunFailure
from MaxText.model.spec import ModelSpec
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel import hosts, runtime
from MaxText.pyconfig import Config
from MaxText.run import adapters, origin
from MaxText.run.execution import build_model
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.tokenizer import tokenizer_of_trained
from MaxText.run.origin import Origin
from MaxText.run.weights import initial_params
from MaxText.tokenizer import Tokenizer
from MaxText.tokenizer.chat.encoder import ChatEncoder
from MaxText.tokenizer.chat.template import ChatTemplate
from MaxText.tokenizer.prepared import PreparedTokenizer

_Tensors = Iterable[tuple[str, np.ndarray]]


def export(config: Config) -> epath.Path:
    """Writes the model as a Hugging Face folder at `export_path`, and returns that folder."""
    target = _export_folder(config.export.export_path)
    model = build_model(config, runtime.start(config.runtime))
    encoder = tokenizer_if_any(config)
    source = origin.of_weights(config, encoder)
    fields = hf_carry.write(config.flat(), model.spec, source.config, _context_length(config, source))
    if config.lora.export_adapter:
        _export_adapter(target, adapters.peft_files(config, model, fields), encoder, config)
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

    files = hf_tokenizer.files(encoder, config.tokenizer.add_bos) if encoder else {}
    files[hf_files.CONFIG] = json.dumps(fields, indent=2).encode()
    if source.generation_config is not None:
        files[hf_files.GENERATION_CONFIG] = json.dumps(source.generation_config, indent=2).encode()
    _publish(target, tensors, files)
    console.say(f"exported: {fields['architectures'][0]} to {target}")
    return target


def _export_adapter(
    target: epath.Path, files: dict[str, bytes], encoder: PreparedTokenizer | None, config: Config
) -> None:
    if hosts.is_first():
        _publish(target, None, files | (hf_tokenizer.files(encoder, config.tokenizer.add_bos) if encoder else {}))
        console.say(f"exported: the adapters to {target}")


def _stop_ids(encoder: PreparedTokenizer) -> int | list[int] | None:
    """Returns EOS, and for a chat model the tokens that end a turn as well."""
    template = ChatTemplate.of(encoder)
    ends = [token for token in ChatEncoder(encoder, template).end_ids if token != encoder.eos_id] if template else []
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
    path = config.checkpoint.load_parameters_path
    run = RunFolder.holding(path)
    is_chosen_for_export = run and not source.config and length != run.keys_at(path)["max_target_length"]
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


def _publish(target: epath.Path, tensors: _Tensors | None, files: Mapping[str, bytes]) -> None:
    if storage.is_remote(target):
        _upload_folder(target, tensors, files)
    else:
        _write_folder(Path(target), tensors, files)


def _write_folder(target: Path, tensors: _Tensors | None, files: Mapping[str, bytes]) -> None:
    draft = target.with_name(f".{target.name}.partial")  # So that no half-written model has the final name.
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        if tensors:
            hf_files.write_tensors(draft, tensors)
        for name, content in files.items():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunFailure(f"{target} cannot be written: {error}. Check export_path and the free space.") from None


def _upload_folder(target: epath.Path, tensors: _Tensors | None, files: Mapping[str, bytes]) -> None:
    try:
        if tensors:
            hf_files.upload_tensors(target, tensors)
        # The config goes last, since no program takes a folder without it for a model.
        for name in sorted(files, key=lambda name: name in (hf_files.CONFIG, hf_files.ADAPTER_CONFIG)):
            storage.write(target / name, files[name])
    except Exception as error:  # Storage clients share no base class.
        with contextlib.suppress(Exception):
            storage.remove(target)
        raise RunFailure(f"{target} cannot be written: {storage.reason(error)}. Check export_path.") from None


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
    store = Store(folder.checkpoints, config.checkpoint)
    encoder = tokenizer_if_any(config)
    source = origin.of_weights(config, encoder)
    check_is_free(folder)
    try:
        hosts.from_first(folder.write_config, config)
        hosts.from_first(origin.save, source, folder)
        if encoder:
            hosts.from_first(tokenizer.save, encoder, folder.tokenizer)
        store.clear_leftovers()
        metadata = {"parameters_of": config.checkpoint.load_parameters_path}
        store.write(folder.checkpoints / "0", Contents(tree, {}, metadata), on_copied=lambda: None)
    except (OSError, ValueError) as error:
        raise RunFailure(f"{folder.path} cannot be written: {storage.reason(error)}. Check the path.") from None
    console.say(f"parameters: written to {folder.checkpoints / '0' / 'items'}")


def _export_folder(path: str) -> epath.Path:
    if not path:
        raise Refusal("export needs a folder to write to, on a disk or in a bucket. Add export_path=FOLDER.")
    target = storage.locate(path)
    if storage.is_file(str(target)) or storage.children(target):
        raise Refusal(f"export_path={path} is not empty, and nothing is overwritten. Name a new folder, or remove it.")
    return target


def tokenizer_if_any(config: Config) -> PreparedTokenizer | None:
    """Returns the tokenizer that the keys name or that the weights come with. Weights may have none."""
    run = RunFolder.holding(config.checkpoint.load_parameters_path)
    is_saved_with_run = run and run.tokenizer.exists()
    if not is_saved_with_run and not tokenizer.is_named(config.tokenizer):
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
