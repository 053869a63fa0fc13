"""Where a model's first weights come from."""

import dataclasses

from MaxText import console
from MaxText.checkpoint import trees
from MaxText.convert import hf_carry, hf_config, hf_files, hf_weights, orbax_weights, vocabulary
from MaxText.errors import Refusal
from MaxText.model.lora import is_adapter
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config, Trait, keys_with
from MaxText.pyconfig.config import SECTIONS
from MaxText.run import adapters, origin
from MaxText.run.folder import RunFolder


def load_params(config: Config, path: str, model: Transformer, use_ema: bool = False) -> Tree:
    """Reads the weights of a run, a checkpoint or a Hugging Face model onto the devices."""
    source = hf_files.find(path, config.data.hf_access_token)
    if source and use_ema:
        raise Refusal(f"use_ema=true, but {path} is a Hugging Face model, which holds no average. Leave it out.")
    if not source:
        check_keys_were_its_own(path)
    size = model.spec.vocab_size
    stored_size = min(_stored_vocab_size(source, path) or size, size)
    stored = model
    if stored_size < size:
        spec = dataclasses.replace(model.spec, vocab_size=stored_size)
        stored = Transformer(spec, model.execution, model.adapters, model.dtypes)
    params = hf_weights.load_params(source, stored) if source else orbax_weights.load_params(path, stored, use_ema)
    console.say(f"weights: {'their moving average, ' if use_ema else ''}loaded from {path}")
    if stored_size < size:
        console.say(f"note: the vocabulary grows from {stored_size} to {size}. New tokens start at the others' mean.")
        params = vocabulary.grown(params, stored_size, model)
    return params


def initial_params(config: Config, model: Transformer) -> Tree:
    """Returns the weights of `load_parameters_path`, or else random ones."""
    seed = config.run.init_weights_seed
    path = config.checkpoint.load_parameters_path
    if not path:
        if config.lora.hf_lora_adapter_path:
            raise Refusal("hf_lora_adapter_path needs its base. Set load_parameters_path.")
        return model.init(seed)
    params = load_params(config, path, model, config.checkpoint.use_ema)
    if "mtp" in model.weights and "mtp" not in params:
        console.say("note: they have no multi-token prediction module, so that starts from random weights.")
    if config.lora.hf_lora_adapter_path:
        if any(map(is_adapter, trees.flat(params))):
            raise Refusal(f"{path} has adapters of its own. Leave hf_lora_adapter_path out, or export it first.")
        params = adapters.with_peft_adapter(config, model, params, _as_transformers_has_it(config, model))
    elif (source := hf_files.find(path, config.data.hf_access_token)) and source.adapter_config():
        console.warn_once(f"{path} also holds a PEFT adapter, which is not applied. Add hf_lora_adapter_path={path}.")
    leaves = trees.flat(params)
    if lacking := [name for name in trees.flat(model.weights) if name not in leaves]:
        leaves |= trees.flat(model.init(seed, only=lacking))
    return trees.nested(leaves)


def _as_transformers_has_it(config: Config, model: Transformer) -> hf_config.HfConfig:
    source = origin.of_weights(config, None)
    length = source.context_length or config.batch.max_target_length
    return hf_config.read(hf_carry.write(config.flat(), model.spec, source.config, length))


def check_keys_were_its_own(path: str) -> None:
    """A run's keys are read from its newest checkpoint. If that is damaged, one with other keys may take its place."""
    run = RunFolder.holding(path)
    if run is None:
        return
    items = trees.find_items(path)
    assumed = run.keys_at(path)
    own = run.keys_at(str(items))
    deciding = {key for name in ("model", "positions", "experts") for key in SECTIONS[name].model_fields}
    if differing := sorted(key for key in deciding & keys_with(Trait.GUARDED) if assumed.get(key) != own.get(key)):
        raise Refusal(f"The last sound checkpoint of {path} has another {differing[0]}. Name it: {items.parent}")


def _stored_vocab_size(source: hf_files.Source | None, path: str) -> int | None:
    """Returns the size of the weights' vocabulary. None for a checkpoint without a run, whose padding is unknown."""
    if source:
        return hf_config.read(source.config).keys["vocab_size"]
    run = RunFolder.holding(path)
    return run.keys_at(path)["vocab_size"] if run else None
