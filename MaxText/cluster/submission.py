"""A job as XPK's arguments or as a JobSet. A restart runs the same command, which resumes the run."""

import dataclasses
import re
import zlib
from typing import Any

from MaxText.parallel.topology import Topology
from MaxText.pyconfig.sections.cluster import LaunchKeys

_SECONDS_TO_SAVE = 300
_GPU_PORT = "6002"


@dataclasses.dataclass(frozen=True)
class Submission:
    run_name: str
    command: list[str]
    topology: Topology
    keys: LaunchKeys

    @property
    def name(self) -> str:
        """Kubernetes takes few characters. A name that had to change gets a digest, so that two stay distinct."""
        if re.fullmatch(r"[a-z]([-a-z0-9]{0,37}[a-z0-9])?", self.run_name):
            return self.run_name
        readable = re.sub(r"[^a-z0-9]+", "-", f"run-{self.run_name.lower()}")[:30].rstrip("-")
        return f"{readable}-{zlib.crc32(self.run_name.encode()):08x}"

    def xpk_arguments(self) -> list[str]:
        keys, topology = self.keys, self.topology
        options = {
            "cluster": keys.launch_cluster,
            "workload": self.name,
            "tpu-type" if topology.is_tpu else "device-type": topology.name.replace(
                topology.kind, topology.family.xpk_name
            ),
            "num-slices" if topology.is_tpu else "num-nodes": topology.slices,
            "docker-image": keys.launch_image,
            "max-restarts": keys.launch_max_restarts,
            "termination-grace-period-seconds": _SECONDS_TO_SAVE,
            "project": keys.launch_project,
            "zone": keys.launch_zone,
            "command": " ".join(map(_bash_word, self.command)),
        }
        given = [f"--{option}={value}" for option, value in options.items() if value != ""]
        return ["workload", "create", *given, *["--dry-run"] * keys.launch_dry_run]

    def jobset(self) -> dict[str, Any]:
        topology = self.topology
        hosts = topology.chips // topology.chips_per_host if topology.is_tpu else topology.slices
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
            nodes = {"gke-tpu-accelerator": topology.family.gke_name, "gke-tpu-topology": topology.shape}
        else:
            nodes = {"gke-accelerator": topology.family.gke_name}
            index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
            container["env"] = [
                {"name": "JAX_COORDINATOR_ADDRESS", "value": f"{self.name}-job-0-0.{self.name}"},
                {"name": "JAX_COORDINATOR_PORT", "value": _GPU_PORT},
                {"name": "NNODES", "value": str(topology.slices)},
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
    """XPK pastes the command into YAML, which Kubernetes expands and bash runs. Escapes survive all three."""
    escaped = re.sub(rb"[^\w=.,/:@+-]", lambda match: rb"\x%02x" % match[0][0], word.encode()).decode()
    return word if escaped == word else f"$'{escaped}'"
