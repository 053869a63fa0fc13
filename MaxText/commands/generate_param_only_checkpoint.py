"""Copy a checkpoint's parameters, without the optimizer's state, to checkpoints/0/items of a new run.

maxloom generate_param_only_checkpoint load_full_state_path=runs/demo run_name=demo-weights

The weights get MaxText's names and are stored in weight_dtype; force_unroll=true gives each layer its own entry.
load_parameters_path may name the source instead, which converts a Hugging Face model too.
"""

from MaxText.errors import Refusal
from MaxText.export import model as export
from MaxText.pyconfig import Request, load
from MaxText.store.implied_keys import config_for_trained
from MaxText.store.quiet import mute_echoes_of_failed_writes

MAIN_KEYS = ("load_full_state_path", "load_parameters_path", "run_name", "use_ema", "weight_dtype", "force_unroll")


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    keys = load(request).checkpoint
    if not (keys.load_full_state_path or keys.load_parameters_path):
        raise Refusal("No source is named. Set load_full_state_path to a run or a checkpoint; run_name names the copy.")
    export.write_parameters(config_for_trained(request))
