"""Tells whether weights are those that an adapter was trained on.

A checksum would differ once the base is exported, or stored in another type. So an adapter carries a few values of
each kind of weight, as `transformers` lays them out. Many are chosen close to zero, where rounding moves a value by
far less than one step of training does.
"""

from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError

from MaxText.errors import Refusal
from MaxText.interop import hf_weights
from MaxText.interop.hf_config import HfConfig
from MaxText.interop.hf_files import Source
from MaxText.interop.hf_links import links
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree

FILE = "maxloom_base.json"
_CANDIDATES = 4096  # Values that are looked at in each tensor.
_SAMPLES = 24
_RELATIVE_TOLERANCE = 2**-7  # Two roundings to bfloat16.
_ABSOLUTE_TOLERANCE = 1e-7  # The smallest numbers of float16.

Samples = dict[str, dict[int, float]]  # For some tensors, values by their places in the flattened tensor.


class AdapterBase(BaseModel):
    """The content of `FILE`: what PEFT's config cannot say of an adapter's base."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    format: Literal[1]
    use_ema: bool  # The base is the moving average of the checkpoint that PEFT's config names.
    samples: Samples

    @classmethod
    def of(cls, adapter: Source) -> "AdapterBase | None":
        """Returns None for an adapter without the file, such as one that PEFT wrote."""
        content = adapter.json(FILE)
        try:
            return None if content is None else cls.model_validate(content)
        except ValidationError:
            raise Refusal(f"{FILE} of {adapter.location} is damaged, or from a newer maxloom. Export again.") from None


def sample(params: Tree, model: Transformer, theirs: HfConfig) -> Samples:
    """Samples the first layer of each weight, since a weight trains in all its layers or in none."""
    first_names: dict[str, str] = {}
    for link in links(model, theirs):
        if not link.offset:  # Rounding 1 + gamma loses a small gamma.
            first_names.setdefault(link.path, link.name)
    samples = {}
    for name, tensor in hf_weights.some_tensors(params, model, theirs, set(first_names.values())):
        values = tensor.reshape(-1)
        places = np.unique(np.linspace(0, values.size - 1, _CANDIDATES).astype(np.int64))
        smallest_first = places[np.argsort(np.abs(values[places]), kind="stable")]
        chosen = smallest_first[np.geomspace(1, len(places), _SAMPLES).astype(np.int64) - 1]
        samples[name] = {int(place): float(values[place]) for place in chosen}
    return samples


def has_samples(params: Tree, model: Transformer, theirs: HfConfig, samples: Samples) -> bool:
    """Returns whether the weights have these values, apart from rounding."""
    has_offset = {link.name for link in links(model, theirs) if link.offset}
    unmatched = samples.keys() - has_offset
    for name, tensor in hf_weights.some_tensors(params, model, theirs, set(unmatched)):
        places = list(samples[name])
        if max(places) >= tensor.size:
            return False
        found = tensor.reshape(-1)[places]
        if np.allclose(found, list(samples[name].values()), _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE):
            unmatched.remove(name)
    return not unmatched
