"""Find a mesh, remat policy and micro batch that fit, and print them as overrides.

  maxloom plan model_name=llama2-7b compile_topology=v5e-16 global_batch_size=64

Without compile_topology, it plans for this machine.
"""

from MaxText import console
from MaxText.pyconfig import Request
from MaxText.run.planning.search import choose_layout
from MaxText.run.planning.target import config_for_planning, find_target


def run(request: Request) -> None:
    config = config_for_planning(request)
    overrides = choose_layout(config, find_target(config))
    console.say("Overrides:\n" + " ".join(f"{key}={value}" for key, value in overrides.items()))
