"""Writes a trained model for other programs: as a Hugging Face folder, or as parameters alone."""

import collections
import json
import shutil
from pathlib import Path

import jax
import numpy as np
from safetensors import SafetensorError

from MaxText import console, storage, tokenizer
from MaxText.checkpoint.store import Contents, Store
from MaxText.convert import hf_config, hf_files, hf_tokenizer, hf_weights, orbax_weights
from MaxText.errors import Refusal, RunFailure
from MaxText.model.weights import Tree
from MaxText.parallel import hosts, runtime
from MaxText.pyconfig import Config
from MaxText.run.execution import build_model
from MaxText.run.folder import RunFolder
from MaxText.run.inputs.loader import find_tokenizer
from MaxText.run.weights import initial_params
from MaxText.tokenizer import Tokenizer


def export(config: Config) -> Path:
    target = _export_folder(config.export.export_path)
    model = build_model(config, runtime.start(config.runtime))
    fields = hf_config.write(config.flat(), model.spec)
    params, encoder = initial_params(config, model), _tokenizer_if_any(config)
    if model.spec.mtp_depths:
        console.say("note: the multi-token prediction module is left out; the logits do not depend on it.")
    if (moe := model.spec.blocks[-1].moe) and moe.capacity_factor:
        console.warn("transformers has no capacity_factor: the exported model drops no token.")
    if not encoder:
        console.warn("The model has no tokenizer, so none is written. Set tokenizer_path to add one.")
    ends = {
        "bos_token_id": encoder and encoder.bos_id,
        "eos_token_id": encoder and encoder.eos_id,
        "pad_token_id": None,
    }
    fields |= ends | dict.fromkeys(["dtype", "torch_dtype"], config.precision.weight_dtype)
    tensors = hf_weights.tensors(params, model, hf_config.read(fields))
    if not hosts.is_first():
        collections.deque(tensors, maxlen=0)
        return target

    files = hf_tokenizer.files(encoder, config.tokenizer.add_bos) if encoder else {}
    draft = target.with_name(f".{target.name}.partial")  # So that no half-written model has the final name.
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        hf_files.write_tensors(draft, tensors)
        for name, content in (files | {hf_files.CONFIG: json.dumps(fields, indent=2).encode()}).items():
            (draft / name).write_bytes(content)
        draft.replace(target)
    except (OSError, SafetensorError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise RunFailure(f"{target} cannot be written: {error}. Check export_path and the free space.") from None
    console.say(f"exported: {fields['architectures'][0]} to {target}")
    return target


def write_parameters(config: Config) -> None:
    model = build_model(config, runtime.start(config.runtime))
    stored = orbax_weights.as_maxtext_stores(initial_params(config, model), model, config.export.force_unroll)
    step = jax.device_put(np.int32(0), model.execution.layout.sharding())
    write_alone(RunFolder.named(config.run), config, {"step": step, "params": {"params": stored}})


def write_alone(folder: RunFolder, config: Config, tree: Tree) -> None:
    """As the only checkpoint of a new run, with the keys and the tokenizer that open it."""
    store, encoder = Store(folder.checkpoints, config.checkpoint), _tokenizer_if_any(config)
    if store.steps():
        raise Refusal(f"{folder.path} has checkpoints already, and nothing is overwritten. Choose another name.")
    try:
        hosts.from_first(folder.write_config, config)
        if encoder:
            hosts.from_first(tokenizer.save, encoder, folder.tokenizer)
        store.clear_leftovers()
        metadata = {"parameters_of": config.checkpoint.load_parameters_path}
        store.write(folder.checkpoints / "0", Contents(tree, {}, metadata), lambda: None)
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
    kept = run and run.tokenizer.exists()
    return find_tokenizer(config) if kept or tokenizer.is_named(config.tokenizer) else None
