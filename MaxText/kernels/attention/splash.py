"""JAX's splash kernel for TPUs. Elsewhere it runs in the Pallas interpreter, which serves tests."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from MaxText.errors import Refusal
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.pyconfig.sections.execution import AttentionKeys

_LANES = 128


def attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    segments: jax.Array | None,
    options: AttentionOptions,
    keys: AttentionKeys,
) -> jax.Array:
    length, first = query.shape[1], key.shape[1] - query.shape[1]
    # Padding goes at the end, where causality hides it.
    queries = length + -length % _LANES
    total = first + queries + -first % _LANES
    mask: splash.Mask = splash.CausalMask((queries, total), offset=first)
    if options.window:
        mask = splash.LocalMask((queries, total), (options.window - 1, 0), offset=first)
    kernel = splash.make_splash_mha(
        splash.MultiHeadMask([mask] * query.shape[2]),
        block_sizes=_block_sizes(keys, queries, total),
        head_shards=1,
        q_seq_shards=1,
        attn_logits_soft_cap=options.soft_cap or None,
        residual_checkpoint_name="context",
        interpret=options.matmul.platform != "tpu",
    )
    ids = None
    if segments is not None:
        padded = jnp.pad(segments, ((0, 0), (0, total - key.shape[1])))
        ids = splash.SegmentIds(padded[:, first : first + queries], padded)
    mixed = jax.vmap(kernel)(_by_head(query, queries), _by_head(key, total), _by_head(value, total), ids)
    return mixed.swapaxes(1, 2)[:, :length]


def _by_head(x: jax.Array, length: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, length - x.shape[1]), (0, 0), (0, 0))).swapaxes(1, 2)


def _block_sizes(keys: AttentionKeys, queries: int, total: int) -> splash.BlockSizes:
    def fit(name: str, length: int) -> int:
        """The largest block, up to the one asked for, that divides the length."""
        asked = getattr(keys, f"sa_block_{name}")
        if asked % _LANES:
            raise Refusal(f"sa_block_{name}={asked} is not a multiple of {_LANES}, which the TPU needs.")
        return next(size for size in range(asked, 0, -_LANES) if length % size == 0)

    kv, kv_dkv, fused = fit("kv", total), fit("kv_dkv", total), keys.sa_use_fused_bwd_kernel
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
