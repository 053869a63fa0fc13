"""Each kernel on one device, forward and backward: against a float32 reference, and then against the clock."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.cluster import tpu_tuning
from MaxText.errors import Refusal
from MaxText.kernels.attention import AttentionKernel, dot_product
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.cross_entropy import Head
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.grouped_matmul import GroupedMatmul, Kernel, choose_kernel
from MaxText.kernels.matmul import Matmul
from MaxText.parallel import compiler_flags, hardware
from MaxText.parallel.layout import Layout
from MaxText.parallel.mesh import build_layout
from MaxText.pyconfig import Config, Request, load
from MaxText.run.selftest.checks import Check, Outcome, median_seconds, random_documents, relative_error, with_gradients

_FP8_TOLERANCE = 0.15  # Gradients keep two bits of mantissa.
_ATTENTION_NAMES = {"cpu": ["blockwise"], "gpu": ["cudnn_flash_te", "tokamax"], "tpu": ["splash"]}
_GROUPED_NAMES = {"cpu": ["loop", "batched"], "gpu": ["batched", "tokamax", "loop"], "tpu": ["megablox", "batched"]}
_GROUPS = 8


def kernel_checks(config: Config, device: Any) -> Iterator[Check]:
    """Attention is timed at the length and the heads that `config` gives, on an accelerator."""
    layout = build_layout(load(Request()).mesh, [device])
    matmul = Matmul(jnp.dtype(jnp.bfloat16), "default", device.platform)
    yield Check("matmul", functools.partial(_matmul, matmul, device))
    yield Check("matmul, fp8_full", functools.partial(_fp8, matmul), tolerance=_FP8_TOLERANCE)
    yield Check("fused loss", functools.partial(_fused_loss, matmul, layout))
    for index, keys in enumerate(_attention_candidates(config, device)):
        run = functools.partial(_attention, config.replace(**keys), matmul, layout)
        overrides = " ".join(f"{key}={value}" for key, value in keys.items())
        blocks = f", blocks of {keys['sa_block_q']}" if "sa_block_q" in keys else ""
        fused = ", fused" if keys.get("sa_use_fused_bwd_kernel") else ""
        yield Check(
            f"attention, {keys['attention']}{blocks}{fused}", run, "attention", overrides, is_optional=index > 0
        )
    for index, name in enumerate(_GROUPED_NAMES.get(device.platform, [])):
        run = functools.partial(_grouped_matmul, name, matmul, device)
        overrides = f"grouped_matmul={'auto' if name == 'megablox' else name}"
        yield Check(f"grouped matmul, {name}", run, "grouped matmul", overrides, is_optional=index > 0)


def _normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), jnp.bfloat16)


def _widened(*arrays: jax.Array) -> list[jax.Array]:
    return [array.astype(jnp.float32) for array in arrays]


def _exact(matmul: Matmul) -> Matmul:
    return Matmul(jnp.dtype(jnp.float32), "highest", matmul.platform)


def _matmul(matmul: Matmul, device: Any) -> Outcome:
    x = _normal(0, 256, 384)
    weight = _normal(1, 384, 512)
    error = relative_error(
        with_gradients(matmul, 2)(x, weight), with_gradients(_exact(matmul), 2)(*_widened(x, weight))
    )
    size = 1024 if device.platform == "cpu" else 8192
    square = _normal(2, size, size)
    seconds = median_seconds(jax.jit(matmul), square, square)
    tflops = 2 * size**3 / seconds / 1e12
    peak = hardware.peak_tflops(device.device_kind)
    return Outcome(error, seconds, f"{tflops:.3g} TFLOP/s" + (f", {tflops / peak:.0%} of the peak" if peak else ""))


def _fp8(matmul: Matmul) -> Outcome:
    x = _normal(0, 256, 384)
    weight = _normal(1, 384, 512)
    expected = with_gradients(_exact(matmul), 2)(*_widened(x, weight))
    return Outcome(relative_error(with_gradients(Fp8(), 2)(x, weight), expected))


def _fused_loss(matmul: Matmul, layout: Layout) -> Outcome:
    hidden = _normal(0, 2, 256, 128)
    kernel = _normal(1, 128, 1000) / 8
    targets = np.random.default_rng(0).integers(1000, size=(2, 256))
    head = Head(matmul, layout, vocab_size=1000, chunk_logits=128 * 1000)

    def fused(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        return head.loss(hidden, kernel, jnp.asarray(targets), jnp.ones(targets.shape)).objective

    def plain(hidden: jax.Array, kernel: jax.Array) -> jax.Array:
        log_probs = jax.nn.log_softmax(_exact(matmul)(hidden, kernel))
        return -jnp.take_along_axis(log_probs, targets[..., None], axis=-1).sum()

    expected = with_gradients(plain, 2)(*_widened(hidden, kernel))
    return Outcome(relative_error(with_gradients(fused, 2)(hidden, kernel), expected))


def _attention_candidates(config: Config, device: Any) -> Iterator[dict[str, Any]]:
    for name in _ATTENTION_NAMES.get(device.platform, ["blockwise"]):
        yield {"attention": name}
    if device.platform != "tpu":
        return
    yield {"attention": "splash", "sa_use_fused_bwd_kernel": True}
    for block in (1024, 2048):
        if block <= config.batch.max_target_length:
            names = ("q", "kv", "q_dkv", "kv_dkv", "q_dq", "kv_dq")
            blocks = {f"sa_block_{name}": block for name in names}
            yield {"attention": "splash", **blocks}
            yield {"attention": "splash", **blocks, "sa_use_fused_bwd_kernel": True}


def _attention(config: Config, matmul: Matmul, layout: Layout) -> Outcome:
    kernel = AttentionKernel(config.attention, layout)
    head_dim = config.model.head_dim

    def operands(sequences: int, length: int, heads: int, kv_heads: int) -> tuple[Any, ...]:
        query = _normal(0, sequences, length, heads, head_dim) * head_dim**-0.5
        key = _normal(1, sequences, length, kv_heads, head_dim)
        value = _normal(2, sequences, length, kv_heads, head_dim)
        return query, key, value, jnp.asarray(random_documents(sequences, length, max(length // 4, 1)))

    def compiled(options: AttentionOptions, inputs: tuple[Any, ...]) -> Any:
        if obstacle := kernel.obstacle(inputs[0], inputs[2], options):
            raise Refusal(f"it {obstacle}")
        step = with_gradients(functools.partial(kernel, options=options), 3)
        return step.lower(*inputs).compile(_compiler_options(layout.device))  # type: ignore[attr-defined]

    # Two blocks each way, so that a tile is skipped, one is masked and one is whole.
    length = 2 * config.attention.sa_block_q if layout.platform == "tpu" else 1024
    small = operands(2, length, 4, 2)
    errors = []
    for window in (0, 200):
        reference = functools.partial(dot_product.attend, options=AttentionOptions(_exact(matmul), window))
        expected = with_gradients(reference, 3)(*_widened(*small[:3]), small[3])
        errors.append(relative_error(compiled(AttentionOptions(matmul, window), small)(*small), expected))
    timed = small
    if layout.platform != "cpu":
        length = config.batch.max_target_length
        heads = config.model.base_num_query_heads, config.model.base_num_kv_heads
        timed = operands(max(16384 // length, 1), length, *heads)
    seconds = median_seconds(compiled(AttentionOptions(matmul), timed), *timed)
    return Outcome(float(np.max(errors)), seconds, f"{len(timed[0])} packed sequences of {length}")


def _compiler_options(device: Any) -> dict[str, Any]:
    """Gives splash the fast memory that `auto` would."""
    tpu = hardware.identify(device.device_kind)
    if not isinstance(tpu, hardware.Tpu) or tpu_tuning.VMEM_OPTION in compiler_flags.in_environment("tpu"):
        return {}
    return {tpu_tuning.VMEM_OPTION: tpu_tuning.vmem_limit_kib(tpu)}


def _grouped_matmul(name: str, matmul: Matmul, device: Any) -> Outcome:
    def prepare(sizes: np.ndarray, inputs: int, outputs: int) -> tuple[Kernel, jax.Array, jax.Array, jax.Array]:
        weights = _normal(1, _GROUPS, inputs, outputs)
        kernel = choose_kernel(name, matmul, device, int(sizes.sum()), weights, strict=True)
        x = _normal(0, kernel.padded_rows(int(sizes.sum()), _GROUPS), inputs)
        return kernel, x, weights, jnp.asarray(sizes + -sizes % kernel.alignment, jnp.int32)

    kernel, whole_x, weights, sizes = prepare(np.array([0, 331, 1, 0, 68, 512, 200, 129]), 256, 384)
    groups = np.repeat(np.arange(_GROUPS), np.asarray(sizes))
    used = len(groups)

    def ours(x: jax.Array, weights: jax.Array) -> jax.Array:
        unused = jnp.full((len(whole_x) - used, x.shape[1]), jnp.nan, x.dtype)
        return GroupedMatmul(kernel)(jnp.concatenate([x, unused]), weights, sizes)[:used]

    def reference(x: jax.Array, weights: jax.Array) -> jax.Array:
        return jnp.einsum("mk,mg,gkn->mn", x, jax.nn.one_hot(groups, _GROUPS), weights, precision="highest")

    expected = with_gradients(reference, 2)(*_widened(whole_x[:used], weights))
    error = relative_error(with_gradients(ours, 2)(whole_x[:used], weights), expected)

    rows, inputs, outputs = (4096, 256, 512) if device.platform == "cpu" else (32768, 2048, 4096)
    uneven = np.random.default_rng(0).multinomial(rows, np.linspace(0.5, 1.5, _GROUPS) / _GROUPS)
    timed_kernel, *operands = prepare(uneven, inputs, outputs)
    seconds = median_seconds(with_gradients(GroupedMatmul(timed_kernel), 2), *operands)
    return Outcome(error, seconds, f"{6 * rows * inputs * outputs / seconds / 1e12:.3g} TFLOP/s")
