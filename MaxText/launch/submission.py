"""A job as XPK's arguments or as a JobSet. A restart runs the same command, which resumes the run."""

import dataclasses
import posixpath
import re
import zlib
from pathlib import PurePosixPath
from typing import Any

from MaxText.errors import Refusal
from MaxText.parallel.topology import Topology
from MaxText.pyconfig.sections.cluster import LaunchKeys

_RESTARTED_EXIT_CODE = 1  # XPK adds those of signals by itself.
_RAMDISK = "/dev/shm/maxloom"  # On the node, so that it outlives a pod.
# GPUDirect's plug-ins come with scripts that set NCCL's variables. XPK mounts them, but does not run them.
_TCPXO = "export NCCL_LIB_DIR=/usr/local/nvidia/lib64; source /usr/local/nvidia/lib64/nccl-env-profile.sh; "
_RDMA = "source /usr/local/gib/scripts/set_nccl_env.sh; "
_NCCL_SETUP = {"h100-mega": _TCPXO, "h200": _RDMA, "b200": _RDMA, "gb200": _RDMA}
_SHARED_MEMORY = "/dev/shm"  # A container has 64 MiB there by default, which is too little for NCCL.
_GPU_PORT = "6002"


def job_name(run_name: str) -> str:
    """Returns the run's name in the few characters that Kubernetes takes. One that had to change gets a digest."""
    if re.fullmatch(r"[a-z]([-a-z0-9]{0,37}[a-z0-9])?", run_name):
        return run_name
    readable = re.sub(r"[^a-z0-9]+", "-", f"run-{run_name.lower()}")[:30].rstrip("-")
    return f"{readable}-{zlib.crc32(run_name.encode()):08x}"


@dataclasses.dataclass(frozen=True)
class Submission:
    """A command, and the hardware that it is to run on."""

    run_name: str
    command: list[str]
    topology: Topology
    keys: LaunchKeys
    ramdisk: str = ""  # The folder of the local checkpoints, if there are any.

    def __post_init__(self) -> None:
        accelerator = self.topology.accelerator
        if not accelerator.gke_name:
            raise Refusal(f"GKE has no {self.topology.kind} machines. Choose another compile_topology.")
        if self.keys.launch_cluster and not accelerator.xpk_name:
            raise Refusal(f"XPK has no {self.topology.kind} machines. Leave launch_cluster out to print a JobSet.")
        if self.keys.launch_cluster and self.ramdisk and not self.topology.is_tpu:
            raise Refusal(
                "XPK mounts a RAM disk only on TPUs, so local_checkpoint_directory would be lost with each restart.\n"
                "Leave the emergency checkpoints out, or leave launch_cluster out to print a JobSet."
            )

    @property
    def name(self) -> str:
        return job_name(self.run_name)

    def outlives_pod(self, folder: str) -> bool:
        """Returns whether a folder is in a bucket or on a volume. Only the cluster knows where XPK mounts its own."""
        if "://" in folder:
            return True
        if self.keys.backend == "xpk":
            return folder.startswith("/") and bool(self.keys.launch_volumes)
        return any(_is_within(folder, mount) for mount, _ in self._claims())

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
            "restart-on-exit-codes": _RESTARTED_EXIT_CODE,
            "termination-grace-period-seconds": keys.launch_grace_seconds,
            "ramdisk-directory": self.ramdisk.removeprefix("/"),
            "project": keys.launch_project,
            "zone": keys.launch_zone,
            "command": self._shell_command(),
        }
        given = [f"--{option}={value}" for option, value in options.items() if value != ""]
        given = [*(f"--storage={name}" for name in keys.launch_volumes), *keys.launch_options, *given]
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
        queue = {"kueue.x-k8s.io/queue-name": self.keys.launch_queue} if self.keys.launch_queue else {}
        return {
            "apiVersion": "jobset.x-k8s.io/v1alpha2",
            "kind": "JobSet",
            "metadata": {"name": self.name, "labels": queue, "annotations": one_slice_each if topology.is_tpu else {}},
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

    def _shell_command(self) -> str:
        """The variables go through `env`, since XPK would paste those of its own option into YAML unquoted."""
        setup = _NCCL_SETUP.get(self.topology.kind, "") if self._hosts_per_job > 1 else ""
        words = ["env", *self.keys.launch_env, *self.command] if self.keys.launch_env else self.command
        return setup + " ".join(map(_bash_word, words))

    def _variables(self) -> list[dict[str, Any]]:
        variables: list[dict[str, Any]] = []
        for name, _, value in (entry.partition("=") for entry in self.keys.launch_env):
            variables.append({"name": name, "value": value.replace("$", "$$")})
        for name, _, source in (entry.partition("=") for entry in self.keys.launch_secrets):
            if not (found := re.fullmatch(r"([-a-z0-9.]+)/([-\w.]+)", source)):
                raise Refusal(f"launch_secrets should give {name} as SECRET/KEY: a Secret's name, and a key in it.")
            variables.append({"name": name, "valueFrom": {"secretKeyRef": {"name": found[1], "key": found[2]}}})
        return variables

    def _claims(self) -> list[tuple[str, dict[str, Any]]]:
        """Returns each of the user's volumes as its folder in the container, and its source."""
        volumes: list[tuple[str, dict[str, Any]]] = []
        for entry in self.keys.launch_volumes:
            if not (found := re.fullmatch(r"([-a-z0-9.]+):(/.*)", entry)):
                raise Refusal(f"launch_volumes has {entry!r}. Write each as CLAIM:FOLDER, such as corpus:/data.")
            volumes.append((found[2], {"persistentVolumeClaim": {"claimName": found[1]}}))
        return volumes

    def _volumes(self) -> list[tuple[str, dict[str, Any]]]:
        volumes = self._claims()
        is_mounted = any(_is_within(self.ramdisk, folder) for folder, _ in volumes)
        if self.ramdisk and not is_mounted:
            volumes.append((self.ramdisk, {"hostPath": {"path": _RAMDISK, "type": "DirectoryOrCreate"}}))
        if not any(_is_within(_SHARED_MEMORY, folder) for folder, _ in volumes):
            volumes.append((_SHARED_MEMORY, {"emptyDir": {"medium": "Memory"}}))
        return volumes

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
        if self.keys.launch_reservation:
            nodes["reservation-name"] = self.keys.launch_reservation
        if variables := [*container.get("env", ()), *self._variables()]:
            container["env"] = variables
        volumes = {f"volume-{number}": volume for number, volume in enumerate(self._volumes())}
        container["volumeMounts"] = [{"name": name, "mountPath": folder} for name, (folder, _) in volumes.items()]
        return {
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": self.keys.launch_grace_seconds,
            "hostNetwork": True,
            "dnsPolicy": "ClusterFirstWithHostNet",
            "nodeSelector": {f"cloud.google.com/{label}": value for label, value in nodes.items()},
            "containers": [container],
            "volumes": [{"name": name} | source for name, (_, source) in volumes.items()],
        }


def _is_within(path: str, folder: str) -> bool:
    return PurePosixPath(posixpath.normpath(path)).is_relative_to(folder)


def _bash_word(word: str) -> str:
    """Quotes a word for XPK, which pastes it into YAML that Kubernetes expands and bash runs."""
    escaped = re.sub(rb"[^\w=.,/:@+-]", lambda match: rb"\x%02x" % match[0][0], word.encode()).decode()
    return word if escaped == word else f"$'{escaped}'"
