"""Compile the training step for compile_topology, without the hardware, and show what it needs.

  maxloom train_compile model_name=llama2-7b compile_topology=v5e-256 per_device_batch_size=4
  maxloom train_compile model_name=llama3.1-8b compile_topology=h100-8 per_device_batch_size=1

Without compile_topology, it compiles for this machine. compiled_trainstep_file keeps the result for train.
"""

from MaxText import console, storage
from MaxText.errors import Refusal
from MaxText.planning import elastic, preview, saved_step
from MaxText.planning.target import find_target
from MaxText.pyconfig import Request
from MaxText.run.config import config_for_planning

MAIN_KEYS = (
    "model_name",
    "compile_topology",
    "compile_topology_num_slices",
    "per_device_batch_size",
    "max_target_length",
    "remat_policy",
    "compiled_trainstep_file",
)


def run(request: Request) -> None:
    config = config_for_planning(request)
    if config.planning.auto_config:
        raise Refusal("auto_config=true chooses when the run starts. Use plan, and pass its overrides instead.")
    jobs = elastic.build_jobs(config, find_target(config).devices)
    path = config.planning.compiled_trainstep_file
    if path:
        saved_step.check_savable(jobs[0], storage.as_named(path))
    job, compiled = preview.compile_ahead(jobs)
    if path:
        saved_step.save_step(job, compiled, storage.as_named(path))
        console.say(f"step: saved to {path}")
    preview.show(job, compiled)
