"""The entry `none` of `token_mixers`: a layer that has a feed-forward branch alone."""

import dataclasses

from flax import nnx

from MaxText.model.execution import Execution
from MaxText.model.spec import NO_MIXER, MixerCost, MixerSpec, ModelSpec


@dataclasses.dataclass(frozen=True)
class AbsentSpec(MixerSpec):
    """It has no weights, no cost and no cache."""

    name = NO_MIXER
    hf_layer_type = "mlp"
    splits_sequences = True

    def module(self, model: ModelSpec, execution: Execution) -> nnx.Module:
        raise AssertionError("A block without a mixer declares none.")

    def cost(self, embed: int, length: int) -> MixerCost:
        return MixerCost(weights=0, mixing_flops=0, activations=0)


MIXERS = {NO_MIXER: lambda layer: AbsentSpec()}
