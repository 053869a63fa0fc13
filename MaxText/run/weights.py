"""Where a model's first weights come from."""

from MaxText import console
from MaxText.convert import hf_files, hf_weights, orbax_weights
from MaxText.model.transformer import Transformer
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config


def load_params(config: Config, path: str, model: Transformer) -> Tree:
    """Reads the weights of a run, a checkpoint or a Hugging Face model onto the devices."""
    source = hf_files.find(path, config.data.hf_access_token)
    params = hf_weights.load_params(source, model) if source else orbax_weights.load_params(path, model)
    console.say(f"weights: loaded from {path}")
    return params


def initial_params(config: Config, model: Transformer) -> Tree:
    """Returns the weights of `load_parameters_path`, or else random ones."""
    seed = config.run.init_weights_seed
    path = config.checkpoint.load_parameters_path
    if not path:
        return model.init(seed)
    params = load_params(config, path, model)
    if "mtp" in model.weights and "mtp" not in params:
        console.say("note: they have no multi-token prediction module, so that starts from random weights.")
        params |= model.init(seed, only="mtp")
    return params
