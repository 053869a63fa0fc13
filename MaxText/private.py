"""The one place that reaches into the private names of other libraries.

Each is looked up when it is first needed, so a release that moves one breaks only its own feature, with a message.
pyproject.toml gives these libraries upper bounds.
"""

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from MaxText.errors import Refusal

CUDNN_STAND_IN = "cudnn_stand_in"
_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"
_ORBAX_SPECS = "orbax.checkpoint._src.serialization.tensorstore_utils"
_TOKAMAX = "tokamax._src.ops.attention"


def find(module: str, name: str) -> Any:
    """Returns `module.name`, or refuses with the version of the library that lacks it."""
    library = module.partition(".")[0]
    importlib.import_module(library)
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        version = getattr(importlib.import_module(library), "__version__", "as installed")
        raise Refusal(
            f"{library} {version} has no {module}.{name}, which maxloom needs. "
            "Install the versions in requirements.txt."
        ) from None


def coordinator_client() -> Any:
    """Returns the client of JAX's key-value store, or None in a process that has joined no others."""
    return find("jax._src.distributed", "global_state").client


def coordinator_place() -> tuple[int, int]:
    """Returns this process's rank and their number, as the coordinator knows them before any device is started."""
    state = find("jax._src.distributed", "global_state")
    return state.process_id, state.num_processes


def coordinator_address() -> str:
    """Returns HOST:PORT of the coordinator that this process has joined."""
    return find("jax._src.distributed", "global_state").coordinator_address


def count_tpu_chips() -> int:
    """Counts this host's TPU chips without starting them."""
    return find("jax._src.hardware_utils", "num_available_tpu_chips_and_device_id")()[0]


def has_nvidia_gpu() -> bool:
    """Tells whether this host has an NVIDIA driver's device files, without starting CUDA."""
    return find("jax._src.hardware_utils", "has_visible_nvidia_gpu")()


@contextlib.contextmanager
def without_compilation_cache() -> Iterator[None]:
    """Switches JAX's persistent cache off for this thread. JAX reads that switch only once after each reset."""
    reset = find("jax.experimental.compilation_cache.compilation_cache", "reset_cache")
    reset()
    try:
        with find("jax._src.config", "enable_compilation_cache")(False):
            yield
    finally:
        reset()


@functools.cache
def teach_orbax_scheme(scheme: str, kvstore: Callable[[str], dict[str, Any]]) -> None:
    """Lets Orbax keep arrays under another scheme than gs://. `kvstore` gives TensorStore's name for such a path."""

    def extend(module: str, name: str, ours: Callable[[str], Any]) -> None:
        theirs = find(module, name)

        def either(path: Any) -> Any:
            return ours(str(path)) if str(path).startswith(scheme) else theirs(path)

        setattr(importlib.import_module(module), name, either)

    extend(_ORBAX_SPECS, "_normalize_path", lambda path: path.rstrip("/"))
    extend(_ORBAX_SPECS, "_use_gcs_driver", lambda _: True)
    extend("orbax.checkpoint._src.path.gcs_utils", "get_kvstore_for_gcs", kvstore)


def add_to_orbax_contexts(resources: dict[str, Any]) -> None:
    """Adds to every context of TensorStore that Orbax makes.

    Within a path's spec, a resource would give each array a writer of its own, and those would race for the manifest.
    """
    for name in ("_BASE_TS_CONTEXT", "_DEFAULT_OCDBT_TS_CONTEXT"):
        find(_ORBAX_SPECS, name).update(resources)


def cudnn_attention(query: Any, key: Any, value: Any, mask: Any, causal: bool, window: int | None) -> Any:
    """Returns cuDNN's output and logsumexp. JAX's public wrapper would scale the queries again."""
    attention = find(_CUDNN, "dot_product_attention")
    mask_type = _cudnn_mask_type(causal)
    return attention(
        query, key, value, mask=mask, mask_type=mask_type, sliding_window_length=window, return_residual=True
    )


def cudnn_attention_grads(
    query: Any,
    key: Any,
    value: Any,
    output: Any,
    logsumexp: Any,
    grad: Any,
    mask: Any,
    causal: bool,
    window: int | None,
) -> Any:
    """Returns the gradients of query, key and value. JAX's own rule takes only the results of its own forward pass."""
    import jax.numpy as jnp

    # An older JAX has cuDNN compute the gradient of any bias, even of a mask.
    has_bias_grad = hasattr(importlib.import_module(_CUDNN), "should_export_dbias")
    settings = {
        "scale": 1.0,
        "seed": 42,
        "dropout_rate": 0.0,
        "variadic_args": (mask is not None, mask is not None and has_bias_grad),
        "mask_type": _cudnn_mask_type(causal),
        "layout": find(_CUDNN, "AttentionLayout").BTNH.value,
        "sliding_window_length": window,
    }
    if "score_mod" in inspect.signature(find(_CUDNN, "dot_product_attention")).parameters:
        settings["score_mod"] = None
    unused = jnp.zeros(0, query.dtype)
    bias = unused if mask is None else jnp.where(mask, 0, find(_CUDNN, "get_large_negative_number")(query.dtype))
    lengths_offsets_and_pages = [unused] * 6
    backward = find(_CUDNN, "_dot_product_attention_bwd_p_wrapper")
    return backward.bind(query, key, value, bias, *lengths_offsets_and_pages, logsumexp, output, grad, **settings)[:3]


def _cudnn_mask_type(causal: bool) -> Any:
    return find(_CUDNN, "MaskType")["CAUSAL" if causal else "NO_MASK"]


@contextlib.contextmanager
def standing_in_for_cudnn(capability: tuple[int, int], version: int) -> Iterator[None]:
    """Lets cuDNN's attention be lowered without a GPU, to calls of the same shapes under another name.

    cuDNN's own compiler needs the driver, so the calls must not reach it.
    """
    from unittest import mock

    def as_numbers(text: str) -> tuple[int, ...]:
        return tuple(map(int, text.split(".")))

    call_name = find(_CUDNN, "get_custom_call_name")
    replacements: dict[str, Any] = {
        "check_cudnn_version": lambda: version,
        "check_compute_capability": lambda least: capability >= as_numbers(least),
        "get_custom_call_name": lambda *kind: call_name(*kind).replace("__cudnn$", f"{CUDNN_STAND_IN}_"),
    }
    for name in replacements:
        find(_CUDNN, name)
    with mock.patch.multiple(_CUDNN, **replacements):
        yield


def qwix_dot(lhs: Any, rhs: Any, **settings: Any) -> Any:
    """Multiplies two matrices through qwix. Its public provider patches JAX around a module, and ends in this call."""
    module = "qwix._src.core.dot_general_qt"
    config = find(module, "DotGeneralQtConfig")(**settings)
    return find(module, "dot_general_qt")(lhs, rhs, (((1,), (0,)), ((), ())), config)


def tokamax_attention(query: Any, key: Any, value: Any, soft_cap: float | None, **ranges: Any) -> Any:
    """Returns the output and the logsumexp of tokamax's GPU attention. Its public function takes only dense masks."""
    import jax.numpy as jnp

    kernel = find(f"{_TOKAMAX}.pallas_mosaic_gpu", "PallasMosaicGpuFlashAttention")()
    mask = _tokamax_mask(**ranges)
    output, (largest, total) = kernel(
        query, key, value, mask=mask, logits_scale=1.0, logits_soft_cap=soft_cap, return_residuals=True
    )
    return output, largest + jnp.log(total)


def tokamax_attention_grads(
    query: Any, key: Any, value: Any, output: Any, logsumexp: Any, grad: Any, soft_cap: float | None, **ranges: Any
) -> Any:
    """Returns the gradients of query, key and value. tokamax's own rule takes only its own forward pass's results."""
    import jax
    import jax.numpy as jnp

    kernel = find(f"{_TOKAMAX}.pallas_mosaic_gpu_vjp", "PallasMosaicGpuFlashAttentionVjp")()
    default_precision = (jax.lax.Precision.DEFAULT,) * 2
    grads = kernel(
        (logsumexp, jnp.ones_like(logsumexp)),
        output,
        grad,
        query,
        key,
        value,
        precision=(default_precision, default_precision),
        logits_dtype=jnp.dtype(jnp.float32),
        logits_scale=1.0,
        logits_soft_cap=soft_cap,
        mask=_tokamax_mask(**ranges),
        dropout_rate=0.0,
        normalize_output=True,
        **dict.fromkeys(("bias", "dropout_mask", "paging_info", "q_indices", "k_indices")),
    )
    return grads["q"], grads["k"], grads["v"]


def _tokamax_mask(key_start: Any, key_end: Any, causal: bool, chosen: Any) -> Any:
    return find(f"{_TOKAMAX}.base", "Mask")(bool_mask=chosen, k_start=key_start, k_end=key_end, is_causal=causal)
