"""A job as XPK's arguments or as a JobSet. A restart runs the same command, which resumes the run."""

import dataclasses
import re
import zlib
from typing import Any

from MaxText.errors import Refusal
from MaxText.parallel.topology import Topology
from MaxText.pyconfig.sections.cluster import LaunchKeys

_SECONDS_TO_SAVE = 300
_GPU_PORT = "6002"


@dataclasses.dataclass(frozen=True)
class Submission:
    """A command, and the hardware that it is to run on."""

    run_name: str
    command: list[str]
    topology: Topology
    keys: LaunchKeys

    def __post_init__(self) -> None:
        accelerator = self.topology.accelerator
        if not accelerator.gke_name:
            raise Refusal(f"GKE has no {self.topology.kind} machines. Choose another compile_topology.")
        if self.keys.launch_cluster and not accelerator.xpk_name:
            raise Refusal(f"XPK has no {self.topology.kind} machines. Leave launch_cluster out to print a JobSet.")

    @property
    def name(self) -> str:
        """The run's name in the few characters that Kubernetes takes. One that had to change gets a digest."""
        if re.fullmatch(r"[a-z]([-a-z0-9]{0,37}[a-z0-9])?", self.run_name):
            return self.run_name
        readable = re.sub(r"[^a-z0-9]+", "-", f"run-{self.run_name.lower()}")[:30].rstrip("-")
        return f"{readable}-{zlib.crc32(self.run_name.encode()):08x}"

    def xpk_arguments(self) -> list[str]:
        keys = self.keys
        topology = self.topology
        xpk_name = topology.accelerator.xpk_name
        hardware: dict[str, Any] = {"tpu-type": f"{xpk_name}-{topology.size}", "num-slices": topology.slices}
        if not topology.is_tpu:
            hardware = {"device-type": f"{xpk_name}-{topology.chips_per_host}", "num-nodes": self._hosts_per_job}
        options = {
            "cluster": keys.launch_cluster,
            "workload": self.name,
            **hardware,
            "docker-image": keys.launch_image,
            "max-restarts": keys.launch_max_restarts,
            "termination-grace-period-seconds": _SECONDS_TO_SAVE,
            "project": keys.launch_project,
            "zone": keys.launch_zone,
            "command": " ".join(map(_bash_word, self.command)),
        }
        given = [f"--{option}={value}" for option, value in options.items() if value != ""]
        if keys.launch_dry_run:
            given.append("--dry-run")
        return ["workload", "create", *given]

    def jobset(self) -> dict[str, Any]:
        topology = self.topology
        hosts = self._hosts_per_job
        # Exit code 2 is a refusal, which no restart would change.
        refused = {"action": "FailJob", "onExitCodes": {"containerName": "maxloom", "operator": "In", "values": [2]}}
        job = {
            "parallelism": hosts,
            "completions": hosts,
            "completionMode": "Indexed",
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [refused]},
            "template": {"spec": self._pod()},
        }
        one_slice_each = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": {"name": self.name, "annotations": one_slice_each if topology.is_tpu else {}},
            "spec": {
                "failurePolicy": {
                    "maxRestarts": self.keys.launch_max_restarts,
                    "rules": [{"name": "refused", "action": "FailJobSet", "onJobFailureReasons": ["PodFailurePolicy"]}],
                },
                "replicatedJobs": [
                    {"name": "job", "replicas": topology.slices if topology.is_tpu else 1, "template": {"spec": job}}
                ],
            },
        }

    @property
    def _hosts_per_job(self) -> int:
        """Each TPU slice is a job of its own. All GPU hosts are one."""
        hosts = self.topology.hosts_per_slice
        return hosts if self.topology.is_tpu else hosts * self.topology.slices

    def _pod(self) -> dict[str, Any]:
        topology = self.topology
        container: dict[str, Any] = {
            "name": "maxloom",
            "image": self.keys.launch_image,
            "command": [word.replace("$", "$$") for word in self.command],  # Kubernetes expands $(NAME).
            "resources": {
                "limits": {"google.com/tpu" if topology.is_tpu else "nvidia.com/gpu": topology.chips_per_host}
            },
        }
        if topology.is_tpu:
            nodes = {"gke-tpu-accelerator": topology.accelerator.gke_name, "gke-tpu-topology": topology.shape}
        else:
            nodes = {"gke-accelerator": topology.accelerator.gke_name}
            index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            container["env"] = [
                {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{self.name}-job-0-0.{self.name}"},
                {"name": "JAX_COORDINATOR_PORT", "value": _GPU_PORT},
                {"name": "NNODES", "value": str(self._hosts_per_job)},
                {"name": "NODE_RANK", "valueFrom": index},
            ]
        return {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": _SECONDS_TO_SAVE,
            "hostNetwork": True,
            "dnsPolicy": "ClusterFirstWithHostNet",
            "nodeSelector": {f"cloud.google.com/{label}": value for label, value in nodes.items()},
            "containers": [container],
        }


def _bash_word(word: str) -> str:
    """Quotes a word for XPK, which pastes it into YAML that Kubernetes expands and bash runs."""
    escaped = re.sub(rb"[^\w=.,/:@+-]", lambda match: rb"\x%02x" % match[0][0], word.encode()).decode()
    return word if escaped == word else f"$'{escaped}'"
