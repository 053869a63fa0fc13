"""Where a model's first weights come from."""

from MaxText import console
from MaxText.convert import orbax_weights
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config


def initial_params(config: Config, model: Transformer) -> Tree:
    if not (path := config.checkpoint.load_parameters_path):
        return model.init(config.run.init_weights_seed)
    params = orbax_weights.load_params(path, model)
    console.say(f"weights: loaded from {path}")
    return params
