"""Saving, resuming, and the guards on an update."""

from typing import Annotated

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, NonNegative, Positive, Section, Trait
from MaxText.pyconfig.usage import needs, only_with

_SAVING = only_with("enable_checkpointing", True)


class CheckpointKeys(Section):
    """When and how the state is saved, and what a run starts from."""

    enable_checkpointing: bool
    async_checkpointing: Annotated[bool, _SAVING]
    checkpoint_period: Annotated[Positive, _SAVING]
    checkpoint_period_seconds: Annotated[NonNegative, _SAVING]
    max_num_checkpoints_to_keep: Annotated[Count, _SAVING]
    load_parameters_path: str
    load_full_state_path: str
    use_ema: bool
    allow_resume_changes: Annotated[tuple[str, ...], _SAVING]
    checkpoint_storage_target_data_file_size_bytes: Annotated[Positive, _SAVING]
    checkpoint_storage_use_ocdbt: Annotated[bool, _SAVING]
    checkpoint_storage_use_zarr3: Annotated[bool, _SAVING]
    enable_single_replica_ckpt_restoring: bool
    enable_emergency_checkpoint: bool
    local_checkpoint_directory: Annotated[str, needs("enable_emergency_checkpoint")]
    local_checkpoint_period: Annotated[Count, needs("enable_emergency_checkpoint")]
    use_replicator_service: bool
    replicator_backup_interval_minutes: Count

    refused = {
        "use_replicator_service": "it needs a Google-hosted service; use enable_emergency_checkpoint",
        "replicator_backup_interval_minutes": "it needs a Google-hosted service; use enable_emergency_checkpoint",
    }

    @property
    def weights_path(self) -> str:
        """The weights to start from, whichever of the two keys names them."""
        return self.load_parameters_path or self.load_full_state_path

    def check(self) -> None:
        if self.load_parameters_path and self.load_full_state_path:
            raise Refusal("load_parameters_path and load_full_state_path are both set. Keep one.")
        local = [bool(self.local_checkpoint_directory), bool(self.local_checkpoint_period)]
        if self.enable_emergency_checkpoint and not (all(local) and self.enable_checkpointing):
            raise Refusal(
                "enable_emergency_checkpoint needs local_checkpoint_directory, a positive local_checkpoint_period "
                "and enable_checkpointing=true. Set them."
            )
        if "://" in self.local_checkpoint_directory:
            raise Refusal(f"local_checkpoint_directory={self.local_checkpoint_directory} should be on the host's disk.")


class GuardKeys(Section):
    """Checks that keep a bad update from being applied."""

    traits = {Trait.COMPILED}

    skip_step_on_spikes: bool
    max_checkify: bool
