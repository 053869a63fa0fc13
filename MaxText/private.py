"""The one place that reaches into the private names of other libraries.

Each is looked up when it is first needed, so a release that moves one breaks only its own feature, with a message.
pyproject.toml gives these libraries upper bounds.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from MaxText.errors import Refusal

CUDNN_STAND_IN = "cudnn_stand_in"
_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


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


def cudnn_attention(query: Any, key: Any, value: Any, mask: Any, window: int | None) -> Any:
    """Calls cuDNN's causal attention. JAX's public wrapper would scale the queries again."""
    causal = find(_CUDNN, "MaskType").CAUSAL
    attention = find(_CUDNN, "dot_product_attention")
    return attention(query, key, value, mask=mask, mask_type=causal, sliding_window_length=window)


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


def tokamax_attention(query: Any, key: Any, value: Any, first_key: Any, soft_cap: float | None) -> Any:
    """Calls tokamax's causal GPU attention. Its public function takes packed rows only as a dense mask."""
    mask = find("tokamax._src.ops.attention.base", "Mask")(k_start=first_key, is_causal=True)
    kernel = find("tokamax._src.ops.attention.pallas_mosaic_gpu", "PallasMosaicGpuFlashAttention")()
    return kernel(query, key, value, mask=mask, logits_scale=1.0, logits_soft_cap=soft_cap)
