"""JAX's splash kernel for TPUs. Elsewhere it runs in the Pallas interpreter, which serves tests."""

import functools
from typing import Any

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from MaxText.errors import Refusal
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.attention.sequence import SequenceSplit
from MaxText.pyconfig.sections.execution import AttentionKeys

_LANES = 128


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    options: AttentionOptions,
    keys: AttentionKeys,
    split: SequenceSplit | None = None,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Each device's number of queries must be a multiple of 128."""
    length = query.shape[1]
    shape = (key.shape[1], key.shape[1])
    mask = splash.LocalMask(shape, (options.window - 1, 0), 0) if options.window else splash.CausalMask(shape)
    if split:
        mask.q_sequence = split.query_order(shape[0]).ravel()
    heads = splash.MultiHeadMask([mask] * query.shape[2])
    kernel = _kernel(heads, options, _block_sizes(keys, length, shape[0]), split.devices if split else 1)
    query_segments = segments
    if split:
        kernel = _own_part(kernel, split)
        query_segments = None if segments is None else segments[:, _own(mask.q_sequence, 0, split)]
    ids = None if segments is None or query_segments is None else splash.SegmentIds(query_segments, segments)
    if sinks is not None:  # The kernel returns their gradient in the type of its output.
        sinks = sinks.astype(query.dtype)
    by_sequence = jax.vmap(functools.partial(kernel, sinks=sinks))
    return by_sequence(query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), ids).swapaxes(1, 2)


def attend_to_chosen(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    chosen: jax.Array,
    options: AttentionOptions,
    keys: AttentionKeys,
    sinks: jax.Array | None = None,
) -> jax.Array:
    """Sparse attention. The kernel reads its mask at run time, and skips the tiles in which nothing is chosen."""
    block_sizes = _block_sizes(keys, query.shape[1], key.shape[1])
    own_sinks = None if sinks is None else sinks.astype(query.dtype)

    def one_sequence(query: jax.Array, key: jax.Array, value: jax.Array, chosen: jax.Array) -> jax.Array:
        kernel = _kernel(chosen[None], options, block_sizes)
        # JAX has made this flag an array, which under `jit` its own `if` cannot read.
        kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=True)
        return kernel(query, key, value, sinks=own_sinks)

    return jax.vmap(one_sequence)(query.swapaxes(1, 2), key.swapaxes(1, 2), value.swapaxes(1, 2), chosen).swapaxes(1, 2)


def _kernel(mask: Any, options: AttentionOptions, block_sizes: splash.BlockSizes, query_shards: int = 1) -> Any:
    return splash.make_splash_mha(
        mask,
        block_sizes=block_sizes,
        head_shards=1,
        q_seq_shards=query_shards,
        attn_logits_soft_cap=options.soft_cap or None,
        residual_checkpoint_name="context",
        interpret=options.matmul.platform != "tpu",
    )


def _own_part(kernel: Any, split: SequenceSplit) -> Any:
    """Returns the kernel with only this device's rows of its tables of blocks."""
    mesh = AbstractMesh((split.devices,), ("queries",))
    specs = kernel.manual_sharding_spec(NamedSharding(mesh, PartitionSpec(None, "queries")))
    return jax.tree.map(lambda table, spec: _own(table, len(spec) - 1, split) if len(spec) else table, kernel, specs)


def _own(table: Any, axis: int, split: SequenceSplit) -> jax.Array:
    size = table.shape[axis] // split.devices
    return jax.lax.dynamic_slice_in_dim(table, split.rank * size, size, axis)


def _block_sizes(keys: AttentionKeys, queries: int, total: int) -> splash.BlockSizes:
    def fit(name: str, length: int) -> int:
        """Returns the largest block, up to the one asked for, that divides the length."""
        asked = getattr(keys, f"sa_block_{name}")
        if asked % _LANES:
            raise Refusal(f"sa_block_{name}={asked} is not a multiple of {_LANES}, which the TPU needs.")
        return next(size for size in range(asked, 0, -_LANES) if length % size == 0)

    kv = fit("kv", total)
    kv_dkv = fit("kv_dkv", total)
    fused = keys.sa_use_fused_bwd_kernel
    return splash.BlockSizes(
        block_q=fit("q", queries),
        block_kv=kv,
        block_kv_compute=fit("kv_compute", kv),
        block_q_dkv=fit("q_dkv", queries),
        block_kv_dkv=kv_dkv,
        block_kv_dkv_compute=fit("kv_dkv_compute", kv_dkv),
        block_q_dq=None if fused else fit("q_dq", queries),
        block_kv_dq=None if fused else fit("kv_dq", total),
        use_fused_bwd_kernel=fused,
        q_layout=splash.QKVLayout[keys.sa_q_layout],
        k_layout=splash.QKVLayout[keys.sa_k_layout],
        v_layout=splash.QKVLayout[keys.sa_v_layout],
    )
