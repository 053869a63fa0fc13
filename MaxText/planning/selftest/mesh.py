"""A small model's loss and gradients with each mesh axis in use, against one device in float32."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.kernels.race.trial import random_documents
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel.mesh import count_slices
from MaxText.planning.selftest.checks import Check, Outcome, relative_error
from MaxText.pyconfig import Config, Request, load
from MaxText.pyconfig.sections.cluster import AXES, axis_key

_LENGTH = 256
_DENSE = {
    "base_emb_dim": 256,
    "base_num_query_heads": 4,
    "base_num_kv_heads": 2,
    "head_dim": 64,
    "base_mlp_dim": 256,
    "base_num_decoder_layers": 2,
    "vocab_size": 512,
    "max_target_length": _LENGTH,
    "scan_layers": True,
    "remat_policy": "full",
}
# Every token takes every expert, since rounding could tip a choice.
_EXPERTS = {"decoder_block": "mixtral", "num_experts": 2, "num_experts_per_tok": 2}
_REFERENCE = {"dtype": "float32", "matmul_precision": "highest", "attention": "dot_product"}


def mesh_checks(config: Config, devices: Sequence[Any]) -> Iterator[Check]:
    """Gives each axis two devices, and the others to the `data` axis."""
    sequences = 2 * len(devices)
    yield Check("model, dense", functools.partial(_compare, {}, False, devices, sequences))
    yield Check("model, experts", functools.partial(_compare, {}, True, devices, sequences))
    per_slice = len(devices) // count_slices(config.mesh, devices)
    if per_slice % 2:
        return
    for axis in AXES:
        if axis != "data":  # The two checks above are on that axis.
            keys = {axis_key("ici", axis): 2}
            yield Check(f"mesh axis {axis}", functools.partial(_compare, keys, axis == "expert", devices, sequences))
    ring = {axis_key("ici", "sequence"): 2, "context_parallel_strategy": "ring"}
    if devices[0].platform != "tpu":  # Splash has no ring.
        yield Check("ring attention", functools.partial(_compare, ring, False, devices, sequences))
    if devices[0].platform != "cpu":
        ragged = {axis_key("ici", "expert"): 2, "expert_exchange": "ragged"}
        yield Check("ragged exchange", functools.partial(_compare, ragged, True, devices, sequences), is_optional=True)


def _compare(mesh_keys: dict[str, Any], experts: bool, devices: Sequence[Any], sequences: int) -> Outcome:
    replicas = {"ici_data_parallelism": -1, "ici_fsdp_parallelism": 1, "allow_split_physical_axes": True}
    model = _model(replicas | mesh_keys | (_EXPERTS if experts else {}), devices, sequences)
    params, expected = _reference(experts, sequences)
    return Outcome(relative_error(_loss_and_gradients(model, params, sequences), expected))


@functools.cache
def _reference(experts: bool, sequences: int) -> tuple[Tree, Any]:
    """Returns weights, with their loss and gradients. Every host computes them for itself."""
    keys = _REFERENCE | (_EXPERTS | {"sparse_matmul": False} if experts else {})
    model = _model(keys, jax.local_devices()[:1], sequences)
    params = jax.device_get(model.init(0))
    return params, _loss_and_gradients(model, params, sequences)


def _model(keys: dict[str, Any], devices: Sequence[Any], sequences: int) -> Transformer:
    return build_model(load(Request(overrides=_DENSE | keys)), devices, sequences * _LENGTH)


def _loss_and_gradients(model: Transformer, params: Tree, sequences: int) -> Any:
    tokens = np.random.default_rng(0).integers(model.spec.vocab_size, size=(sequences, _LENGTH + 1), dtype=np.int32)
    segments = random_documents(sequences, _LENGTH, _LENGTH // 3)
    positions = np.broadcast_to(np.arange(_LENGTH, dtype=np.int32), segments.shape)

    def loss(params: Tree, tokens: jax.Array, context: Context) -> jax.Array:
        hidden, _ = model.hidden(params, tokens[:, :-1], context)
        weights = jnp.ones(segments.shape) / segments.size
        return model.head.loss(hidden, model.head_kernel(params), tokens[:, 1:], weights).objective

    def place(value: np.ndarray, sharding: Any) -> jax.Array:
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)

    replicated = model.execution.layout.sharding()
    placed = jax.tree.map(lambda value, like: place(value, like.sharding), params, model.abstract_params())
    inputs = jax.tree.map(lambda value: place(value, replicated), (tokens, Context(positions, segments)))  # type: ignore[arg-type]
    return jax.device_get(jax.jit(jax.value_and_grad(loss), out_shardings=replicated)(placed, *inputs))
