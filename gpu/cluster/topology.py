"""Where this node stands: its NVLink domain, and its rank in the network. Any node runs it, so it imports little."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping

DOMAIN_LABEL, RANK_LABEL, NAME_LABEL = "ray.io/gpu-domain", "grpoflow/rank", "grpoflow/node"
_LONGEST_LABEL = 63
_NVIDIA_SMI_SECONDS = 60


def read_topology() -> dict[str, str | None]:
    return {"domain": domain_in(_gpu_report()), "rank": sortable(network_address(os.environ))}


def node_labels() -> dict[str, str]:
    labels = {DOMAIN_LABEL: domain_in(_gpu_report()), RANK_LABEL: network_address(os.environ), NAME_LABEL: node_name()}
    return {
        key: re.sub(r"[^\w.-]", "-", value, flags=re.A)[-_LONGEST_LABEL:].strip("-_.")
        for key, value in labels.items()
        if value
    }


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def domain_in(report: str) -> str | None:
    """From the output of `nvidia-smi -q`. None unless all GPUs have joined one fabric that can span nodes."""
    domains = set()
    for section in re.finditer(r"^( +)Fabric *\r?\n((?:\1 +.*\n?)*)", report, re.MULTILINE):
        fields: dict[str, str] = {}
        for name, _, value in (line.partition(":") for line in section[2].splitlines()):
            fields.setdefault(name.replace(" ", "").lower(), value.strip())
        cluster, clique = fields.get("clusteruuid", ""), fields.get("cliqueid", "")
        has_joined = (fields.get("state"), fields.get("status")) == ("Completed", "Success")
        # A node whose switches reach only its own GPUs reports a cluster of all zeros.
        is_real = re.fullmatch(r"[0-9a-fA-F-]+", cluster) and cluster.strip("0-") and clique.isdigit()
        domains.add(f"{cluster.lower()}.{clique}" if has_joined and is_real else None)
    return domains.pop() if len(domains) == 1 else None


def network_address(environment: Mapping[str, str]) -> str:
    """From the outermost switch or block down to the node."""
    return environment.get("SLURM_TOPOLOGY_ADDR") or environment.get("SLURMD_NODENAME") or socket.gethostname()


def sortable(address: str) -> str:
    """With its numbers padded, so that n9 comes before n10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), address)


def _gpu_report() -> str:
    try:
        return subprocess.run(["nvidia-smi", "-q"], capture_output=True, text=True, timeout=_NVIDIA_SMI_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
