"""What the driver does with the nodes of a cluster: examines them, reserves them, and kills processes on them."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from gpu.cluster import topology
from gpu.cluster.messages import Inspect, NodeReport, Reserve
from gpu.processes import supervisor

_ANSWER_SECONDS = 90
_GRANT_SECONDS = 60

# A node may lack our code. That is one of the things that it is asked about.
for _module in (sys.modules[__name__], topology, supervisor):
    ray.cloudpickle.register_pickle_by_value(_module)


def on(node: str | None) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} if node else {}


def name_of(node: dict[str, Any]) -> str:
    return str(node["Labels"].get(topology.NAME_LABEL) or node["NodeManagerHostname"])


def inspect(message: Inspect) -> list[NodeReport]:
    free = available_resources_per_node()
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(message.resource)]
    task = ray.remote(num_cpus=0, max_retries=0)(_look_around)
    answers = [task.options(**on(node["NodeID"])).remote(message.paths, message.logs) for node in nodes]
    ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_SECONDS) if answers else None
    reports = []
    for node, answer in zip(nodes, answers, strict=True):
        try:
            found = ray.get(answer, timeout=0.1)
        except ray.exceptions.RayError as error:
            print(f"The node {name_of(node)} does not answer: {error}", file=sys.stderr)
            continue
        labels = node["Labels"]
        reports.append(
            NodeReport(
                id=node["NodeID"],
                name=name_of(node),
                address=node["NodeManagerAddress"],
                free=int(free.get(node["NodeID"], {}).get(message.resource, 0)),
                cores=max(min(found["cores"], int(node["Resources"].get("CPU") or found["cores"])), 1),
                domain=labels.get(topology.DOMAIN_LABEL) or found["domain"],
                rank=topology.sortable(labels.get(topology.RANK_LABEL, "")) or found["rank"],
                unseen=found["unseen"],
            )
        )
    return reports


def reserve(message: Reserve) -> tuple[Any, dict[str, list[str]] | None]:
    """All at once, so that two runs cannot each get half. The group lasts for as long as this process."""
    group = placement_group(
        [{message.resource: count} for count in message.counts.values()],
        bundle_label_selector=[{"ray.io/node-id": node} for node in message.counts],
    )
    if not group.wait(_GRANT_SECONDS):
        remove_placement_group(group)
        return None, None
    if message.resource != "GPU":
        return group, {node: [] for node in message.counts}
    # Workers are then given these by CUDA_VISIBLE_DEVICES, so that rank and GPU go together as planned.
    task = ray.remote(num_cpus=0, max_retries=0)(_granted_gpus)
    answers = [
        task.options(num_gpus=count, scheduling_strategy=PlacementGroupSchedulingStrategy(group, at)).remote()
        for at, count in enumerate(message.counts.values())
    ]
    return group, dict(zip(message.counts, ray.get(answers, timeout=_ANSWER_SECONDS), strict=True))


def kill(node: str, pid: int) -> None:
    ray.get(ray.remote(num_cpus=0, max_retries=0)(supervisor.kill_tree).options(**on(node)).remote(pid))


def _end_earlier_workers(logs: str) -> None:
    """Ray asks the workers of a lost driver to end. A frozen one does not, and keeps its GPU's memory."""
    own = re.compile(re.escape(os.path.realpath(logs)) + r"/\w+-\d+-attempt-\d+\.log")
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if own.fullmatch(str(Path(f"/proc/{pid}/fd/1").readlink())):
                supervisor.kill_tree(pid)


def _look_around(paths: list[str], logs: str) -> dict[str, Any]:
    _end_earlier_workers(logs)
    unseen = [path for path in paths if not os.access(path, os.R_OK)]
    return {**topology.read_topology(), "cores": len(os.sched_getaffinity(0)), "unseen": unseen}


def _granted_gpus() -> list[str]:
    return sorted(map(str, ray.get_gpu_ids()), key=topology.sortable)
