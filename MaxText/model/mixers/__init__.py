"""Token mixers: the part of a block in which tokens see earlier ones. A new kind is one more row of `MIXERS`."""

from MaxText.model.mixers.attention import Attention
from MaxText.model.mixers.base import Mixer
from MaxText.model.mixers.delta_net import GatedDeltaNet
from MaxText.model.mixers.latent_attention import LatentAttention
from MaxText.model.mixers.plugged_in import PluggedIn

# By the `kind` of a block's mixer spec.
MIXERS: dict[str, type[Mixer]] = {
    "attention": Attention,
    "latent_attention": LatentAttention,
    "gated_delta_net": GatedDeltaNet,
    "plugged_in": PluggedIn,
}
