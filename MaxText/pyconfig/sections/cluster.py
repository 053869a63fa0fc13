"""Processes, devices and how the work is spread over them."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import (
    Count,
    CountOrUnset,
    NonNegative,
    Positive,
    PositiveOrUnset,
    Section,
    Share,
    Trait,
)
from MaxText.pyconfig.usage import Condition, only_with

MeshAxes = Annotated[tuple[str, ...], BeforeValidator(lambda axes: [axes] if isinstance(axes, str) else axes or [])]

AXES = (
    "data",
    "stage",
    "fsdp",
    "fsdp_transpose",
    "sequence",
    "tensor",
    "tensor_transpose",
    "tensor_sequence",
    "expert",
    "autoregressive",
)

PIPELINED = Condition("without ici_pipeline_parallelism or dcn_pipeline_parallelism")
_DUMPING = only_with("dump_hlo", True)


def axis_key(network: str, axis: str) -> str:
    """Returns the key that holds the size of a mesh axis on the ici or dcn network."""
    return f"{network}_{'pipeline' if axis == 'stage' else axis}_parallelism"


class RuntimeKeys(Section):
    """How JAX and its compiler are started."""

    hardware: Literal["auto", "cpu", "gpu", "gpu_multiprocess", "tpu"]
    jax_cache_dir: str
    jax_debug_log_modules: str
    skip_jax_distributed_system: bool
    jax_distributed_initialization_timeout: Positive
    enable_single_controller: bool
    compiler_flags: tuple[Annotated[str, Field(pattern=r"^--\S+$")], ...]
    dump_hlo: bool
    dump_hlo_local_dir: Annotated[str, _DUMPING]
    dump_hlo_delete_local_after: Annotated[bool, _DUMPING]
    dump_hlo_gcs_dir: Annotated[str, _DUMPING]
    dump_hlo_module_name: Annotated[str, _DUMPING]
    dump_hlo_xla_flags: Annotated[str, _DUMPING]
    dump_hlo_upload_all: Annotated[bool, _DUMPING]

    refused = {"enable_single_controller": "it needs Pathways; start one process per host"}


class MeshKeys(Section):
    """The device mesh, and the rules that shard arrays over it."""

    traits = {Trait.COMPILED}

    mesh_axes: tuple[str, ...]
    ici_data_parallelism: PositiveOrUnset
    ici_fsdp_parallelism: PositiveOrUnset
    ici_fsdp_transpose_parallelism: PositiveOrUnset
    ici_sequence_parallelism: PositiveOrUnset
    ici_tensor_parallelism: PositiveOrUnset
    ici_tensor_transpose_parallelism: PositiveOrUnset
    ici_tensor_sequence_parallelism: PositiveOrUnset
    ici_expert_parallelism: PositiveOrUnset
    ici_pipeline_parallelism: PositiveOrUnset
    ici_autoregressive_parallelism: PositiveOrUnset
    dcn_data_parallelism: PositiveOrUnset
    dcn_fsdp_parallelism: PositiveOrUnset
    dcn_fsdp_transpose_parallelism: PositiveOrUnset
    dcn_sequence_parallelism: PositiveOrUnset
    dcn_tensor_parallelism: PositiveOrUnset
    dcn_tensor_transpose_parallelism: PositiveOrUnset
    dcn_tensor_sequence_parallelism: PositiveOrUnset
    dcn_expert_parallelism: PositiveOrUnset
    dcn_pipeline_parallelism: PositiveOrUnset
    dcn_autoregressive_parallelism: PositiveOrUnset
    num_slices: PositiveOrUnset
    sharding_tolerance: NonNegative
    allow_split_physical_axes: bool
    custom_mesh: Literal["", "hybrid_ring_64x4", "hybrid_ring_32x8"]
    optimize_mesh_for_tpu_v6e: bool
    data_sharding: tuple[MeshAxes]
    logical_axis_rules: tuple[tuple[str, MeshAxes], ...]

    def check(self) -> None:
        if sorted(self.mesh_axes) != sorted(AXES):
            raise Refusal(f"mesh_axes={list(self.mesh_axes)} should list each of these once: {', '.join(AXES)}.")
        for owner, axes in (*self.logical_axis_rules, ("data_sharding", self.data_sharding[0])):
            if unknown := [axis for axis in axes if axis not in AXES]:
                raise Refusal(f"The rule for {owner} names {unknown[0]}, which is not one of: {', '.join(AXES)}.")


class PipelineKeys(Section):
    """How layers and microbatches are laid over pipeline stages."""

    traits = {Trait.COMPILED}
    conditions = (PIPELINED,)

    num_layers_per_pipeline_stage: Positive
    num_pipeline_repeats: PositiveOrUnset
    num_pipeline_microbatches: PositiveOrUnset
    num_layers_in_first_pipeline_stage: CountOrUnset
    num_layers_in_last_pipeline_stage: CountOrUnset
    pipeline_delay_activation_forwarding: bool
    pipeline_fsdp_ag_once: bool
    scan_pipeline_iterations: bool
    set_remat_policy_on_pipeline_iterations: bool
    set_remat_policy_on_layers_per_stage: bool


class PlanningKeys(Section):
    """Compiling and planning for hardware that need not be present."""

    compile_topology: Annotated[str, Trait.LAUNCH_ONLY]
    compile_topology_num_slices: Annotated[PositiveOrUnset, Trait.LAUNCH_ONLY]
    compiled_trainstep_file: str
    auto_config: bool
    auto_config_memory_fraction: Annotated[Share, Field(gt=0), only_with("auto_config", True)]
    auto_config_reference_batch: Annotated[Count, only_with("auto_config", True)]


class LaunchKeys(Section):
    """Where `launch` submits a job."""

    traits = {Trait.LAUNCH_ONLY}

    launch_backend: Literal["auto", "xpk", "jobset", "slurm"]
    launch_cluster: str
    launch_image: str
    launch_project: str
    launch_zone: str
    launch_max_restarts: Count
    launch_min_nodes: Count
    launch_dry_run: bool
    launch_compile: bool
    launch_grace_seconds: Annotated[Positive, Field(le=65535)]
    launch_env: tuple[str, ...]
    launch_secrets: tuple[str, ...]
    launch_volumes: tuple[str, ...]
    launch_reservation: Annotated[str, Field(pattern=r"^[\w./-]*$")]
    launch_queue: Annotated[str, Field(pattern=r"^[-a-z0-9.]*$")]
    launch_options: tuple[str, ...]

    @property
    def backend(self) -> str:
        if self.launch_backend != "auto":
            return self.launch_backend
        return "xpk" if self.launch_cluster else "jobset"

    def check(self) -> None:
        for key, form in (("launch_env", "NAME=VALUE"), ("launch_secrets", "NAME=SOURCE")):
            for entry in getattr(self, key):
                if not re.match(r"[A-Za-z_]\w*=", entry, re.ASCII):
                    raise Refusal(f"An entry of {key} is not {form}. Check it, and the commas between them.")
        for option in self.launch_options:
            if not re.fullmatch(r"--[a-z][-a-z0-9]*(=.*)?", option):
                raise Refusal(f"launch_options has {option!r}. Write each as --name or --name=value.")
