"""A new token mixer: a gated convolution over the last few tokens, here in every other layer.

python examples/short_convolution.py steps=100
maxloom train run_name=mixer_plugin plugins=examples/short_convolution.py token_mixers=short_conv,attention
maxloom decode run_name=mixer_plugin plugins=examples/short_convolution.py max_prefill_predict_length=32
"""

import sys
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from MaxText import api


class ShortConvolution(api.Mixer):
    """y = (gate(x) * convolve(value(x))) @ out, with one filter for each channel."""

    def __init__(self, embed: int, window: int) -> None:
        self.embed = embed
        self.window = window  # So decoding keeps only that many inputs.

    def weights(self) -> Mapping[str, api.Weight]:
        square = (self.embed, self.embed)
        std = self.embed**-0.5
        return {
            "gate": api.Weight(square, ("embed", "mlp"), std=std),
            "value": api.Weight(square, ("embed", "mlp"), std=std),
            "filters": api.Weight((self.window, self.embed), (None, "mlp"), role="vector", constant=1 / self.window),
            "out": api.Weight(square, ("mlp", "embed"), std=std),
        }

    def __call__(
        self, weights: Mapping[str, jax.Array], x: jax.Array, positions: jax.Array, segment_ids: jax.Array
    ) -> jax.Array:
        values = x @ weights["value"]  # [batch, length, embed]
        convolved = jnp.zeros_like(values)
        for distance in range(self.window):
            same_document = delayed(segment_ids, distance) == segment_ids
            convolved += (
                jnp.where(same_document[..., None], delayed(values, distance), 0) * weights["filters"][distance]
            )
        return (jax.nn.silu(x @ weights["gate"]) * convolved) @ weights["out"]

    def flops(self, length: int) -> float:
        return 6 * self.window * self.embed


def delayed(x: jax.Array, distance: int) -> jax.Array:
    """Returns [batch, length, ...] with each token replaced by the one `distance` before it, or by zeros."""
    padding = [(0, 0), (distance, 0)] + [(0, 0)] * (x.ndim - 2)
    return jnp.pad(x, padding)[:, : x.shape[1]]


def register(plugin: api.Plugin) -> None:
    plugin.add_key("conv_window", 4, "How many tokens the short convolution reads.")
    plugin.add_mixer("short_conv", lambda keys, embed: ShortConvolution(embed, keys["conv_window"]))


if __name__ == "__main__":
    keys = {"run_name": "hybrid"} | dict(argument.split("=", 1) for argument in sys.argv[1:])
    result = api.train(plugins=[__file__], token_mixers=["short_conv", "attention"], **keys)
    print(result, api.load(result.folder, plugins=[__file__]).generate(["def "], max_new_tokens=8))
