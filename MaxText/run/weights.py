"""Where a model's first weights come from."""

from MaxText import console
from MaxText.convert import hf_files, hf_weights, orbax_weights
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config


def initial_params(config: Config, model: Transformer) -> Tree:
    seed = config.run.init_weights_seed
    if not (path := config.checkpoint.load_parameters_path):
        return model.init(seed)
    source = hf_files.find(path, config.data.hf_access_token)
    params = hf_weights.load_params(source, model) if source else orbax_weights.load_params(path, model)
    console.say(f"weights: loaded from {path}")
    if "mtp" in model.weights and "mtp" not in params:
        console.say("note: they have no multi-token prediction module, so that starts from random weights.")
        params |= model.init(seed, only="mtp")
    return params
