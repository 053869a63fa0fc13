"""Where a model's first weights come from."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from MaxText import console, pytrees
from MaxText.errors import Refusal
from MaxText.interop import hf_config, hf_files, hf_weights
from MaxText.model.lora import is_adapter
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.store import adapters, origin
from MaxText.store.orbax_weights import StoredWeights
from MaxText.store.source import ModelSource


class WeightReader:
    """The weights that the keys name, to be read one at a time. Only a base with a PEFT adapter is held whole."""

    def __init__(self, config: Config, model: Transformer) -> None:
        self.config = config
        self.source = ModelSource.of(config)
        self.name = config.lora.hf_lora_adapter_path or self.source.path
        self._readers: Mapping[str, Callable[[], jax.Array]]
        has_more_tokens = self.source.hf and self.source.vocab_size != model.spec.vocab_size
        if config.lora.hf_lora_adapter_path or has_more_tokens:
            whole = pytrees.flat(initial_params(config, model))
            self._readers = {name: functools.partial(whole.__getitem__, name) for name in whole}
        elif self.source.hf:
            _check_is_plain_model(self.source.hf, config, config.checkpoint.use_ema)
            self._readers = hf_weights.readers(self.source.hf, model)
        else:
            stored = StoredWeights(self.source.path, model, config.checkpoint.use_ema)
            self.name = str(stored.items.parent)
            self.source = ModelSource.at(self.name, config)
            self._readers = {name: functools.partial(_read_one, stored, name) for name in stored.weights}
        self.weights = list(self._readers)

    def read(self, name: str) -> jax.Array:
        """Returns a weight in float32, as a new array that the caller may donate."""
        return jnp.array(self._readers[name](), jnp.float32)


def _read_one(stored: StoredWeights, name: str) -> jax.Array:
    return stored.read([name], "float32")[name]


def load_params(config: Config, path: str, model: Transformer, use_ema: bool = False, label: str = "weights") -> Tree:
    """Reads the weights of a run, a checkpoint or a Hugging Face model onto the devices. The log calls them `label`."""
    source = ModelSource.at(path, config)
    if source.hf:
        _check_is_plain_model(source.hf, config, use_ema)
    size = model.spec.vocab_size
    stored_size = min(source.vocab_size or size, size)
    stored = model
    if stored_size < size:
        spec = dataclasses.replace(model.spec, vocab_size=stored_size)
        stored = Transformer(spec, model.execution, model.adapters, model.dtypes)
    params = source.read_weights(stored, use_ema)
    console.say(f"{label}: {'their moving average, ' if use_ema else ''}loaded from {path}")
    if stored_size < size:
        console.say(f"note: the vocabulary grows from {stored_size} to {size}. New tokens start at the others' mean.")
        params = _with_grown_vocabulary(params, stored_size, model)
    return params


def initial_params(config: Config, model: Transformer, label: str = "weights") -> Tree:
    """Returns the weights of `load_parameters_path`, or else random ones."""
    seed = config.run.init_weights_seed
    path = config.checkpoint.load_parameters_path
    if not path:
        if config.lora.hf_lora_adapter_path:
            raise Refusal("hf_lora_adapter_path needs its base. Set load_parameters_path.")
        return model.init(seed)
    params = load_params(config, path, model, config.checkpoint.use_ema, label)
    if "mtp" in model.weights and "mtp" not in params:
        console.say("note: they have no multi-token prediction module, so that starts from random weights.")
    if config.lora.hf_lora_adapter_path:
        if any(map(is_adapter, pytrees.flat(params))):
            raise Refusal(f"{path} has adapters of its own. Leave hf_lora_adapter_path out, or export it first.")
        params = adapters.with_peft_adapter(config, model, params, _as_transformers_has_it(config, model))
    leaves = pytrees.flat(params)
    if lacking := [name for name in pytrees.flat(model.weights) if name not in leaves]:
        leaves |= pytrees.flat(model.init(seed, only=lacking))
    return pytrees.nested(leaves)


def _as_transformers_has_it(config: Config, model: Transformer) -> hf_config.HfConfig:
    source = origin.of_weights(config, None)
    length = source.context_length or config.batch.max_target_length
    return hf_config.read(hf_config.write_over(config.flat(), model.spec, source.config, length))


def _check_is_plain_model(source: hf_files.Source, config: Config, use_ema: bool) -> None:
    if use_ema:
        raise Refusal(f"use_ema=true, but {source.location} is a Hugging Face model, with no average. Leave it out.")
    adapter = adapters.named_in(config)
    is_applied = adapter is not None and adapter.location == source.location
    if not is_applied and source.adapter_config() is not None:
        raise Refusal(
            f"{source.location} holds an adapter as well as weights, and here only weights can be used. "
            "Export it to merge the two, or move the adapter's files away."
        )


def _with_grown_vocabulary(params: Tree, size_before: int, model: Transformer) -> Tree:
    """Returns the weights with the model's larger vocabulary.

    A new token starts at the mean of the others, in the embedding and in the head. Its logit is then the mean of
    theirs, before any soft cap, so the model's predictions hardly change.
    """
    weights = pytrees.flat(model.weights)
    wanted = pytrees.flat(model.abstract_params())
    leaves = pytrees.flat(params)
    paths = ["token_embedder/embedding", "decoder/logits_dense/kernel"]
    if model.spec.layer_input and not model.spec.layer_input.rows:
        paths.append("decoder/layer_inputs/embedding")
    for path in paths:
        if path in leaves:
            axis = weights[path].axes.index("vocab")
            extend = functools.partial(_extended, size_before=size_before, size=wanted[path].shape[axis], axis=axis)
            leaves[path] = jax.jit(extend, out_shardings=wanted[path].sharding)(leaves[path])
    return pytrees.nested(leaves)


def _extended(table: jax.Array, size_before: int, size: int, axis: int) -> jax.Array:
    known = jax.lax.slice_in_dim(table, 0, size_before, axis=axis)  # Without the padding.
    mean = known.mean(axis, dtype=jnp.float32, keepdims=True).astype(table.dtype)
    return jnp.concatenate([known, mean.repeat(size - size_before, axis)], axis)
