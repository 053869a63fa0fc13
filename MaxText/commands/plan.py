"""Find a mesh, remat policy and micro batch that fit, and print them as overrides.

  maxloom plan model_name=llama2-7b compile_topology=v5e-16 global_batch_size=64

Without compile_topology, it plans for this machine.
"""

import json
import shlex

from MaxText import console
from MaxText.planning.search import choose_layouts
from MaxText.planning.target import find_target
from MaxText.pyconfig import Request
from MaxText.run.config import config_for_planning

MAIN_KEYS = ("model_name", "compile_topology", "compile_topology_num_slices", "global_batch_size", "max_target_length")


def run(request: Request) -> None:
    config = config_for_planning(request)
    overrides = choose_layouts(config, find_target(config))
    words = [f"{key}={json.dumps(value) if isinstance(value, list) else value}" for key, value in overrides.items()]
    console.say(f"Overrides:\n{shlex.join(words)}")
