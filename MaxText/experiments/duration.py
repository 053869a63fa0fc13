"""How long a run would train on hardware that is only described."""

from MaxText import console
from MaxText.errors import Refusal
from MaxText.parallel.topology import Topology
from MaxText.planning import elastic, preview
from MaxText.planning.hlo import Program
from MaxText.planning.target import find_target
from MaxText.pyconfig import Config

_ASSUMED_MFU = 0.4
_SECONDS_IN_A_DAY = 86400


def training_time(config: Config, topology: Topology) -> tuple[float | None, str]:
    """Returns the days, and a sentence on them. A job that the hardware cannot run has none."""
    try:
        with console.showing_only(lambda line: False):
            if topology.missing_compiler:
                job = elastic.build_jobs(config, topology.stand_ins())[0]
                seconds = job.step_cost().tflops / (_ASSUMED_MFU * topology.accelerator.tflops)
                method = f"at an assumed MFU of {_ASSUMED_MFU:.0%}. An estimate needs {topology.missing_compiler}"
            else:
                job, compiled = preview.compile_ahead(elastic.build_jobs(config, find_target(config).devices))
                seconds = preview.estimate_step(job, Program(compiled.as_text())).total
                method = f"at train_compile's estimate of {seconds:.3f} s a step."
    except Refusal as refusal:
        return None, f"The days on {topology} are unknown. {refusal}"
    days = seconds * job.steps / _SECONDS_IN_A_DAY
    return days, f"On {topology}, it takes {days:.3g} days, {method}"
