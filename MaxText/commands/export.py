"""Write a run's newest checkpoint, or load_parameters_path, as a Hugging Face folder.

maxloom export run_name=demo export_path=demo-hf

The folder gets safetensors in weight_dtype, config.json and the tokenizer.
"""

from MaxText.errors import Refusal
from MaxText.export import model
from MaxText.pyconfig import Request, load
from MaxText.store.implied_keys import config_for_trained

MAIN_KEYS = ("run_name", "load_parameters_path", "use_ema", "export_path", "export_adapter", "weight_dtype")


def run(request: Request) -> None:
    if load(request).checkpoint.load_full_state_path:
        raise Refusal("export needs only the weights. Give that path as load_parameters_path.")
    model.export(config_for_trained(request))
