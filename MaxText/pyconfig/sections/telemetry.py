"""What a run shows of itself."""

from typing import Annotated, Literal

from pydantic import Field

from MaxText.errors import Refusal
from MaxText.pyconfig.section import Count, CountOrUnset, Positive, Section, Trait
from MaxText.pyconfig.usage import needs, only_with


class TelemetryKeys(Section):
    """Metrics, reports, profiles and stack dumps."""

    log_period: Positive
    metrics_file: str
    enable_tensorboard: bool
    gcs_metrics: bool
    save_config_to_gcs: bool
    record_internal_nn_metrics: Annotated[bool, Trait.COMPILED]
    wandb_project: str
    report_path: str
    report_runs: tuple[str, ...]
    profiler: Literal["", "xplane", "nsys"]
    skip_first_n_steps_for_profiler: Annotated[Count, only_with("profiler")]
    profiler_steps: Annotated[Positive, only_with("profiler")]
    profile_cleanly: Annotated[bool, only_with("profiler")]
    profile_periodically_period: Annotated[CountOrUnset, only_with("profiler")]
    upload_all_profiler_results: Annotated[bool, only_with("profiler")]
    collect_stack_trace: bool
    stack_trace_to_cloud: Annotated[bool, needs("collect_stack_trace")]
    stack_trace_interval_seconds: Annotated[Positive, only_with("collect_stack_trace")]
    enable_goodput_recording: bool
    monitor_goodput: bool
    goodput_upload_interval_seconds: Positive
    monitor_step_time_deviation: bool
    step_deviation_interval_seconds: Annotated[Positive, only_with("monitor_step_time_deviation")]
    prometheus_port: Count
    prometheus_host: Annotated[str, Field(min_length=1), needs("prometheus_port")]
    report_heartbeat_metric_for_gcp_monitoring: Annotated[bool, needs("prometheus_port")]
    heartbeat_reporting_interval_in_seconds: Annotated[
        Positive, only_with("report_heartbeat_metric_for_gcp_monitoring")
    ]
    report_performance_metric_for_gcp_monitoring: Annotated[bool, needs("prometheus_port")]
    enable_checkpoint_cloud_logger: Annotated[bool, only_with("enable_checkpointing", True)]
    enable_pathways_goodput: bool
    use_vertex_tensorboard: bool
    vertex_tensorboard_project: str
    vertex_tensorboard_region: str

    refused = {
        "enable_pathways_goodput": "it needs Pathways; use enable_goodput_recording",
        "use_vertex_tensorboard": "it needs Vertex AI; point TensorBoard at the run's tensorboard folder",
        "vertex_tensorboard_project": "it needs Vertex AI; point TensorBoard at the run's tensorboard folder",
        "vertex_tensorboard_region": "it needs Vertex AI; point TensorBoard at the run's tensorboard folder",
    }
    hints = {"save_config_to_gcs": "config.yml is always written"}

    def check(self) -> None:
        if self.prometheus_port > 65535:
            raise Refusal(f"prometheus_port={self.prometheus_port} is no port. Choose one up to 65535.")
        if self.profiler and 0 < self.profile_periodically_period < self.profiler_steps:
            raise Refusal(
                f"profile_periodically_period={self.profile_periodically_period} is shorter than one profile of "
                f"profiler_steps={self.profiler_steps}. Raise it."
            )
