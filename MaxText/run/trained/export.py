"""Writes a trained model for other programs: as a Hugging Face folder, or as parameters alone."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError

from MaxText import console, storage, tokenizer
from MaxText.checkpoint.store import Contents, Store
from MaxText.convert import hf_config, hf_files, hf_tokenizer, hf_weights, orbax_weights
from MaxText.errors import Refusal, RunFailure
from MaxText.model.spec import ModelSpec
from MaxText.model.weights import Tree
from MaxText.parallel import hosts, runtime
from MaxText.pyconfig import Config
from MaxText.run.execution import build_model
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.loader import find_tokenizer
from MaxText.run.weights import initial_params
from MaxText.tokenizer import Tokenizer


def export(config: Config) -> Path:
    """Writes the model as a Hugging Face folder at `export_path`, and returns that folder."""
    target = _export_folder(config.export.export_path)
    model = build_model(config, runtime.start(config.runtime))
    fields = hf_config.write(config.flat(), model.spec)
    params = initial_params(config, model)
    encoder = _tokenizer_if_any(config)
    _tell_what_is_left_out(model.spec, encoder)
    fields |= {
        "bos_token_id": encoder.bos_id if encoder else None,
        "eos_token_id": encoder.eos_id if encoder else None,
        "pad_token_id": None,
        "dtype": config.precision.weight_dtype,
        "torch_dtype": config.precision.weight_dtype,
    }
    tensors = hf_weights.tensors(params, model, hf_config.read(fields))
    if not hosts.is_first():
        for _ in tensors:  # The first host needs this one's shards of each.
            pass
        return target

    files = hf_tokenizer.files(encoder, config.tokenizer.add_bos) if encoder else {}
    files[hf_files.CONFIG] = json.dumps(fields, indent=2).encode()
    _write_folder(target, tensors, files)
    console.say(f"exported: {fields['architectures'][0]} to {target}")
    return target


def _tell_what_is_left_out(spec: ModelSpec, encoder: Tokenizer | None) -> None:
    if spec.mtp_depths:
        console.say("note: the multi-token prediction module is left out; the logits do not depend on it.")
    if any(block.moe and block.moe.capacity_factor for block in spec.blocks):
        console.warn("transformers has no capacity_factor: the exported model drops no token.")
    if not encoder:
        console.warn("The model has no tokenizer, so none is written. Set tokenizer_path to add one.")


def _write_folder(target: Path, tensors: Iterable[tuple[str, np.ndarray]], files: Mapping[str, bytes]) -> None:
    draft = target.with_name(f".{target.name}.partial")  # So that no half-written model has the final name.
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        hf_files.write_tensors(draft, tensors)
        for name, content in files.items():
            (draft / name).write_bytes(content)
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunFailure(f"{target} cannot be written: {error}. Check export_path and the free space.") from None


def write_parameters(config: Config) -> None:
    """Writes the weights, under MaxText's names, as the run `run_name`."""
    model = build_model(config, runtime.start(config.runtime))
    stored = orbax_weights.as_maxtext_stores(initial_params(config, model), model, config.export.force_unroll)
    step = jax.device_put(np.int32(0), model.execution.layout.sharding())
    write_as_new_run(RunFolder.named(config.run), config, {"step": step, "params": {"params": stored}})


def write_as_new_run(folder: RunFolder, config: Config, tree: Tree) -> None:
    """Writes a tree as the only checkpoint of a new run, with the keys and the tokenizer that open it."""
    store = Store(folder.checkpoints, config.checkpoint)
    encoder = _tokenizer_if_any(config)
    if store.steps():
        raise Refusal(f"{folder.path} has checkpoints already, and nothing is overwritten. Choose another name.")
    try:
        hosts.from_first(folder.write_config, config)
        if encoder:
            hosts.from_first(tokenizer.save, encoder, folder.tokenizer)
        store.clear_leftovers()
        metadata = {"parameters_of": config.checkpoint.load_parameters_path}
        store.write(folder.checkpoints / "0", Contents(tree, {}, metadata), on_copied=lambda: None)
    except (OSError, ValueError) as error:
        raise RunFailure(f"{folder.path} cannot be written: {storage.reason(error)}. Check the path.") from None
    console.say(f"parameters: written to {folder.checkpoints / '0' / 'items'}")


def _export_folder(path: str) -> Path:
    if not path or "://" in path:
        raise Refusal("export needs a local folder to write to. Add export_path=FOLDER.")
    target = Path(path).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise Refusal(f"export_path={path} is not empty, and nothing is overwritten. Name a new folder, or remove it.")
    return target


def _tokenizer_if_any(config: Config) -> Tokenizer | None:
    run = RunFolder.holding(config.checkpoint.load_parameters_path)
    is_saved_with_run = run and run.tokenizer.exists()
    return find_tokenizer(config) if is_saved_with_run or tokenizer.is_named(config.tokenizer) else None
