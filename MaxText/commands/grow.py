"""Write a larger model that computes the same function, as the parameters of a new run.

maxloom grow run_name=big load_parameters_path=runs/small base_num_decoder_layers=24 base_emb_dim=2048

It may have more layers, a wider residual stream, wider MLPs, more heads, or experts in place of dense MLPs.
A run that starts from it, by load_parameters_path, goes on in the data where the smaller model stopped.
"""

from MaxText.export.growth.grow import grow
from MaxText.pyconfig import Request
from MaxText.store.quiet import mute_echoes_of_failed_writes

MAIN_KEYS = (
    "load_parameters_path",
    "run_name",
    "base_output_directory",
    "base_num_decoder_layers",
    "base_emb_dim",
    "base_mlp_dim",
    "base_num_query_heads",
    "base_num_kv_heads",
    "num_experts",
    "num_experts_per_tok",
)


def run(request: Request) -> None:
    mute_echoes_of_failed_writes()
    grow(request)
