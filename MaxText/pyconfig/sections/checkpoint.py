"""Saving, resuming, and the guards on an update."""

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, Positive, Section, unbuilt


class CheckpointKeys(Section):
    enable_checkpointing: bool
    async_checkpointing: bool
    checkpoint_period: Positive
    max_num_checkpoints_to_keep: Count
    load_parameters_path: str
    load_full_state_path: str
    allow_resume_changes: tuple[str, ...]
    checkpoint_storage_target_data_file_size_bytes: Positive
    checkpoint_storage_use_ocdbt: bool
    checkpoint_storage_use_zarr3: bool
    enable_single_replica_ckpt_restoring: bool
    enable_emergency_checkpoint: bool
    local_checkpoint_directory: str
    local_checkpoint_period: Count
    use_replicator_service: bool
    replicator_backup_interval_minutes: Count

    refused = {
        "use_replicator_service": "it needs a Google-hosted service; use enable_emergency_checkpoint",
        "replicator_backup_interval_minutes": "it needs a Google-hosted service; use enable_emergency_checkpoint",
    } | unbuilt(
        "max_num_checkpoints_to_keep allow_resume_changes enable_single_replica_ckpt_restoring "
        "enable_emergency_checkpoint local_checkpoint_directory local_checkpoint_period"
    )

    def check(self) -> None:
        if self.load_parameters_path and self.load_full_state_path:
            raise Refusal("load_parameters_path and load_full_state_path are both set. Keep one.")


class GuardKeys(Section):
    skip_step_on_spikes: bool
    max_checkify: bool

    refused = unbuilt("skip_step_on_spikes max_checkify")
