"""The compiler flags of the tests, whose programs are tiny: compiling them takes far longer than running them."""

from importlib import metadata


def for_cpu(devices=1):
    flags = [f"--xla_force_host_platform_device_count={devices}", "--xla_backend_optimization_level=0"]
    # These compile in a third of the time. Later versions lack them, so the smoke set runs the usual emitters.
    if metadata.version("jaxlib").startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    return " ".join(flags)
