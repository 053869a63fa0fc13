"""The checks of `selftest`: each kernel on one device, and then each mesh axis, against a float32 reference."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.errors import Refusal
from MaxText.kernels.attention import AttentionKernel, AttentionProblem
from MaxText.kernels.attention.options import AttentionOptions
from MaxText.kernels.cross_entropy import Head
from MaxText.kernels.fp8 import Fp8
from MaxText.kernels.grouped_matmul import ExpertProblem
from MaxText.kernels.matmul import Matmul
from MaxText.kernels.race import trial
from MaxText.kernels.race.attention import AttentionTrial
from MaxText.kernels.race.experts import GroupedMatmulTrial
from MaxText.kernels.race.trial import random_documents
from MaxText.model.build import build_model
from MaxText.model.execution import Context
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.parallel import compiler_flags, hardware
from MaxText.parallel.layout import Layout
from MaxText.parallel.mesh import build_layout, count_slices
from MaxText.planning import tpu_tuning
from MaxText.pyconfig import Config, Request, load
from MaxText.pyconfig.sections.cluster import AXES, axis_key

_FP8_TOLERANCE = 0.15  # Gradients keep two bits of mantissa.
# The first of each runs wherever the platform does. The others may be missing.
_ATTENTION_NAMES = {"cpu": ["blockwise"], "gpu": ["cudnn_flash_te", "tokamax"], "tpu": ["splash"]}
_GROUPED_NAMES = {"cpu": ["loop", "batched"], "gpu": ["batched", "pallas", "tokamax"], "tpu": ["auto", "batched"]}
_GROUPS = 8
# Rounding to bfloat16 gives about 0.01, and a wrong mask, group or shard gives 0.3 or more.
BFLOAT16_TOLERANCE = 0.06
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


class Outcome(NamedTuple):
    """What a check has found."""

    error: float  # Relative to the reference.
    seconds: float | None = None
    remark: str = ""


class Check(NamedTuple):
    """One thing to try."""

    name: str
    run: Callable[[], Outcome]
    contest: str = ""  # Of the checks in one contest, the fastest that is right gives its keys to the user.
    keys: str = ""
    tolerance: float = BFLOAT16_TOLERANCE
    is_optional: bool = False  # No default runs it, so it may be missing or unable to compile.


def relative_error(actual: Any, expected: Any) -> float:
    """Returns the largest, over the arrays of two trees, of the norm of the difference over the expected norm."""
    errors = []
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        reference = np.asarray(theirs, np.float64)
        errors.append(np.linalg.norm(np.asarray(ours, np.float64) - reference) / np.linalg.norm(reference))
    return float(np.max(errors))  # NumPy's max keeps a NaN.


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
        name = f"attention, {keys['attention']}{blocks}{fused}"
        yield Check(name, run, "attention", overrides, trial.Trial.tolerance, is_optional=index > 0)
    for index, name in enumerate(_GROUPED_NAMES.get(device.platform, [])):
        run = functools.partial(_grouped_matmul, name, matmul, device)
        overrides = f"grouped_matmul={name}"
        yield Check(
            f"grouped matmul, {name}", run, "grouped matmul", overrides, trial.Trial.tolerance, is_optional=index > 0
        )


def _normal(seed: int, *shape: int) -> jax.Array:
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32), jnp.bfloat16)


def _widened(*arrays: jax.Array) -> list[jax.Array]:
    return [array.astype(jnp.float32) for array in arrays]


def _exact(matmul: Matmul) -> Matmul:
    return Matmul(jnp.dtype(jnp.float32), "highest", matmul.platform)


def _with_gradients(function: Callable[..., jax.Array], *inputs: jax.Array) -> Any:
    shape = jax.eval_shape(function, *inputs).shape
    grad = np.cos(np.arange(math.prod(shape), dtype=np.float32) % 1009).reshape(shape)
    return jax.jit(functools.partial(trial.with_gradients, function))(inputs, grad)


def _matmul(matmul: Matmul, device: Any) -> Outcome:
    x = _normal(0, 256, 384)
    weight = _normal(1, 384, 512)
    error = relative_error(_with_gradients(matmul, x, weight), _with_gradients(_exact(matmul), *_widened(x, weight)))
    size = 1024 if device.platform == "cpu" else 8192
    square = _normal(2, size, size)
    squared = jax.jit(lambda x: matmul(x, x))
    jax.block_until_ready(squared(square))
    seconds = trial.median_seconds(squared, square)
    tflops = 2 * size**3 / seconds / 1e12
    peak = hardware.peak_tflops(device.device_kind)
    return Outcome(error, seconds, f"{tflops:.3g} TFLOP/s" + (f", {tflops / peak:.0%} of the peak" if peak else ""))


def _fp8(matmul: Matmul) -> Outcome:
    x = _normal(0, 256, 384)
    weight = _normal(1, 384, 512)
    expected = _with_gradients(_exact(matmul), *_widened(x, weight))
    return Outcome(relative_error(_with_gradients(Fp8(), x, weight), expected))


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

    expected = _with_gradients(plain, *_widened(hidden, kernel))
    return Outcome(relative_error(_with_gradients(fused, hidden, kernel), expected))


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

    def problem(sequences: int, length: int, heads: int, kv_heads: int, window: int = 0) -> AttentionProblem:
        shapes = [(sequences, length, count, config.model.head_dim) for count in (heads, kv_heads, kv_heads)]
        operands = tuple(jax.ShapeDtypeStruct(shape, matmul.dtype) for shape in shapes)
        options = AttentionOptions(matmul, window)
        return AttentionProblem(operands, options, packed=True, sinks=bool(window), dropout=False, split=None)

    # Two blocks each way, so that a tile is skipped, one is masked and one is whole.
    length = 2 * config.attention.sa_block_q if layout.platform == "tpu" else 1024
    windowed = problem(2, length, 4, 2, window=200)
    timed = problem(2, length, 4, 2)
    if layout.platform != "cpu":
        length = config.batch.max_target_length
        heads = config.model.base_num_query_heads, config.model.base_num_kv_heads
        timed = problem(max(16384 // length, 1), length, *heads)
    if obstacle := timed.obstacle(kernel.name, layout.device):
        raise Refusal(f"it {obstacle}")
    options = _compiler_options(layout.device)
    windowed_error, _ = AttentionTrial(kernel, windowed).measure(kernel.name, options)
    error, seconds = AttentionTrial(kernel, timed).measure(kernel.name, options)
    return Outcome(max(error, windowed_error), seconds, f"{timed.operands[0].shape[0]} packed sequences of {length}")


def _compiler_options(device: Any) -> dict[str, Any]:
    """Gives splash the fast memory that `auto` would."""
    tpu = hardware.identify(device.device_kind)
    if not isinstance(tpu, hardware.Tpu) or tpu_tuning.VMEM_OPTION in compiler_flags.in_environment("tpu"):
        return {}
    return {tpu_tuning.VMEM_OPTION: tpu_tuning.vmem_limit_kib(tpu)}


def _grouped_matmul(name: str, matmul: Matmul, device: Any) -> Outcome:
    rows, inputs, outputs = (4096, 256, 512) if device.platform == "cpu" else (32768, 2048, 4096)
    problem = ExpertProblem(matmul, None, rows, ((_GROUPS, inputs, outputs),))
    if obstacle := problem.obstacle(name, device):
        raise Refusal(f"it {obstacle}")
    error, seconds = GroupedMatmulTrial(device, problem, 0).measure(name)
    return Outcome(error, seconds, f"{6 * rows * inputs * outputs / seconds / 1e12:.3g} TFLOP/s")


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
