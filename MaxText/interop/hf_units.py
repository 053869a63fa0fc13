"""The factors and offsets by which our weights differ from those of `transformers`."""

import numpy as np

from MaxText import pytrees
from MaxText.interop.hf_config import HfConfig
from MaxText.interop.hf_links import links
from MaxText.model.lora import UP
from MaxText.model.transformer import Transformer
from MaxText.model.weights import WeightSpec

ByName = dict[str, np.ndarray]


def gains_and_offsets(model: Transformer, theirs: HfConfig) -> tuple[ByName, ByName]:
    """Returns both for each weight that has either. They broadcast against the stored weight.

    An adapter's second factor has the gain of its matrix.
    """
    weights = pytrees.flat(model.weights)
    gains: ByName = {}
    offsets: ByName = {}
    for link in links(model, theirs):
        if np.all(link.gain == 1) and not link.offset:
            continue
        weight = weights[link.path]
        shape = [1 if axis in weight.stored_input_axes else size for axis, size in enumerate(weight.stored_shape)]
        if link.path not in gains:
            gains[link.path] = np.ones(shape, np.float32)
            offsets[link.path] = np.zeros(shape, np.float32)
        gains[link.path][link.index] = link.gain
        offsets[link.path][link.index] = link.offset
    for name in [name for name in gains if name + UP in weights]:
        gains[name + UP] = _for_second_factor(gains[name], weights[name], weights[name + UP])
        offsets[name + UP] = np.zeros((), np.float32)
    return gains, offsets


def _for_second_factor(gain: np.ndarray, matrix: WeightSpec, factor: WeightSpec) -> np.ndarray:
    """The matrix's gain has size 1 on its input axes, so the other axes are in the factor's order already."""
    by_layer = np.moveaxis(gain, matrix.layer_axis, 0)
    shape = [1 if axis in factor.input_axes else size for axis, size in enumerate(factor.shape)]
    return np.moveaxis(by_layer.reshape(factor.layers, *shape), 0, factor.layer_axis)
