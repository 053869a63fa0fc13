"""Lowers a job for a TPU without its compiler. That applies Pallas's rules, and says nothing of memory."""

import contextlib
import dataclasses
from unittest import mock

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from MaxText.model import build
from MaxText.parallel import mesh
from MaxText.parallel.layout import Layout
from MaxText.parallel.topology import Topology
from MaxText.planning import tuning
from MaxText.training.job import build_job, rows_are_packed

DEVICE_KINDS = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5", "v6e": "TPU v6 lite", "tpu7x": "TPU7x"}


@dataclasses.dataclass(frozen=True)
class AbstractLayout(Layout):
    """A layout whose mesh has no devices."""

    chip: object = None

    @property
    def device(self):
        return self.chip


@contextlib.contextmanager
def job_for_tpus(config):
    """Yields the job as `auto` would first try it."""
    topology = Topology.from_keys(config.planning)
    kind = DEVICE_KINDS[topology.kind]
    devices = topology.stand_ins()
    chip = dataclasses.replace(devices[0], platform="tpu", device_kind=kind)
    plain_order = config.mesh.model_copy(update={"custom_mesh": "", "optimize_mesh_for_tpu_v6e": False})
    shape = mesh.build_layout(plain_order, devices).mesh.shape
    cores = 2 if topology.kind in ("v4", "v5p") else 1
    types = (AxisType.Auto,) * len(shape)
    abstract = AbstractMesh(
        tuple(shape.values()), tuple(shape), types, abstract_device=AbstractDevice(kind, cores, "tpu")
    )
    with (
        mock.patch.object(
            build, "build_layout", lambda keys, _: AbstractLayout(abstract, keys.logical_axis_rules, chip)
        ),
        jax.sharding.use_abstract_mesh(abstract),
    ):
        job = build_job(config, devices, rows_are_packed(config))
        yield job.tuned(tuning.candidates(job, {})[0])


def check_lowering(config):
    """Lowers the training step, and checks that the TPU's own kernels are in it."""
    with job_for_tpus(config) as job:
        text = job.trace().lower(lowering_platforms=("tpu",)).as_text()
    spec = job.model.spec
    models = [job.model, *(teacher.model for teacher in job.train_step.teachers.values())]
    has_attention = any(mixer.head_dim for model in models for mixer in model.spec.mixers)
    has_splash = job.model.execution.attention.name == "splash" and has_attention
    has_megablox = bool(spec.moe) and spec.moe.kernel != "dense" and config.expert_kernel.grouped_matmul == "auto"
    assert ("splash_m" in text) == has_splash
    assert ("@tgmm" in text or "@gmm" in text) == has_megablox
    assert ("tpu_custom_call" in text) == (has_splash or has_megablox)
