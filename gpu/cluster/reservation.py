"""The nodes that a run holds, on any kind of cluster: gets them, places the ranks, and gives them back."""

import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from checkpoints.files import write_whole
from checkpoints.run_folder import RankPlacement
from gpu.cluster import slurm
from gpu.cluster.client import Cluster, ClusterLost
from gpu.cluster.context import RunContext
from gpu.cluster.messages import Inspect, NodeReport, Reserve, Setup
from gpu.cluster.shipping import UserCode, ship_packages, ship_user_code
from gpu.cluster.topology import node_name
from gpu.processes.allocator import ONE_HEAP
from gpu.processes.variables import USUAL_PRIORITY
from gpu.scorers.limits import most_scorers
from grpo.clock import awake
from grpo.errors import BadInput, NeverScheduled, PermanentError, TimeLimit, Unavailable, some_of
from grpo.planning.placement import Node, Placement, Shortage, nodes_needed, place
from grpo.planning.schedule import Schedule

_RAY_WAIT_SECONDS = 600.0
_JOIN_SECONDS = 1800.0  # A container image can take this long to arrive.
_STRIKES = 2
_READ_AT_START = re.compile(
    r"PATH|LANG|RAY_worker_niceness|PYTHON[A-Z0-9]+|LD_(LIBRARY_PATH|PRELOAD)|(LC|MALLOC|GLIBC|OMP|MKL|OPENBLAS)_\w+"
)


@dataclass(frozen=True)
class WorkerSlot:
    """Where one worker runs."""

    node: str | None
    """Ray's id. None on a local cluster."""
    address: str
    gpu: str | None
    cores: int


class Reservation:
    def __init__(self, run: RunContext) -> None:
        self._run, self._plan, self._settings = run, run.plan, run.plan.recipe.cluster
        self.cluster: Cluster | None = None
        self.slots: dict[str, list[WorkerSlot]] = {}
        self.user_code = UserCode(run.inputs.rewards, run.inputs.turn_code, run.inputs.method_code)
        self._allocation: slurm.Allocation | None = None
        self._reports: dict[str, NodeReport] = {}
        self._strikes: Counter[str] = Counter()
        self._runtime_env: dict[str, object] | None = None
        self._code = run.folder.path / ".code"

    def open(self) -> Cluster:
        if self.cluster is None:
            try:
                self._reports = {}
                with self._run.clock.stopped():
                    self.cluster = cluster = Cluster(self._setup(), self._run.folder.logs / "ray.log")
                    placement, gpus = self._local_placement() if self._settings.is_local else self._take_nodes(cluster)
            except BaseException as error:
                self.close_cluster()
                if isinstance(error, ClusterLost) and self._allocation and (blind := self._allocation.blind_nodes()):
                    raise _unseen(f"the run folder {self._run.folder.path}", blind) from None
                raise
            self._settle(placement, gpus)
        return self.cluster

    def close_cluster(self) -> None:
        """An allocation is kept, so that Ray's death does not mean another wait in the queue."""
        cluster, self.cluster = self.cluster, None
        if cluster:
            cluster.close()

    def release(self) -> None:
        allocation, self._allocation = self._allocation, None
        try:
            self.close_cluster()
        finally:
            if allocation:
                allocation.release()

    @property
    def is_inherited(self) -> bool:
        """Whether the flow itself runs in the allocation, and ends with it."""
        return self._settings.kind == "slurm" and slurm.enclosing_job() is not None

    @property
    def rendezvous_folder(self) -> Path | None:
        """On one machine, ranks find each other through a file, and open no port for it."""
        return self.cluster.scratch if self.cluster and self._settings.is_local else None

    def seconds_left(self) -> float:
        return self._allocation.seconds_left() if self._allocation else float("inf")

    def after_fault(self, fault: Exception, node: str | None) -> Exception:
        """Gives up what cannot be used again, and returns the fault by its true cause. `node` is the one to blame."""
        job, ending = (self._allocation.job, self._allocation.ending()) if self._allocation else (None, None)
        if ending in (None, "NODE_FAIL"):
            for key, name in self._suspects(node):
                self._strikes[key] += 1
                if self._strikes[key] == _STRIKES:
                    self._shun(name)
        if ending:
            self.release()
            if ending == "TIMEOUT":
                return TimeLimit(f"The Slurm job {job} reached its time limit in the middle of a step.")
            # A flow that runs inside the job has no other to go to.
            return (PermanentError if self.is_inherited else ClusterLost)(f"The Slurm job {job} has ended as {ending}.")
        if isinstance(fault, ClusterLost):
            self.close_cluster()
        return fault

    def _suspects(self, node: str | None) -> list[tuple[str, str]]:
        """Keys and names: of that node, or else of those that did not join Ray when others did."""
        if node in self._reports:
            return [(self._key(self._reports[node]), self._reports[node].name)]
        joined = {report.name for report in self._reports.values()}
        held = self._allocation.node_names() if self._allocation and joined and not self.is_inherited else []
        return [(name, name) for name in held if name not in joined]

    def _shun(self, name: str) -> None:
        if self._allocation:
            if self.is_inherited or not self._slurm_can_avoid():
                return
            self.release()
        self.close_cluster()
        self._run.listener.warn(
            f"The node {name} has failed {_STRIKES} times, and is avoided from now on if others can do."
        )

    def _key(self, report: NodeReport) -> str:
        """Slurm's nodes get new ids with each start of Ray, and another cluster's may share a name."""
        return report.name if self._settings.kind == "slurm" else report.id

    @property
    def _shunned(self) -> frozenset[str]:
        return frozenset(key for key, strikes in self._strikes.items() if strikes >= _STRIKES)

    def _slurm_can_avoid(self) -> bool:
        try:
            slurm.require_accepted(self._plan, self._shunned)
        except (BadInput, Unavailable):
            return False
        return True

    def _setup(self) -> Setup:
        settings, silence = self._settings, self._plan.recipe.recovery.silence_seconds
        if self._runtime_env is None:
            self._runtime_env = self._ship()
        defaults = ONE_HEAP if self._plan.device == "cpu" else {}
        if settings.kind != "slurm":
            return Setup(settings.kind, silence, settings.address, runtime_env=self._runtime_env, defaults=defaults)
        if self._allocation is None:
            self._allocation = allocation = slurm.Allocation(self._plan, self._run.folder.path)
            allocation.submit(self._shunned if self._shunned and self._slurm_can_avoid() else frozenset())
            self._run.listener.note("allocation", f"Using the Slurm job {allocation.job}.", job=allocation.job)
        self._allocation.wait_until_granted()
        address, launcher = self._allocation.head_address(), self._allocation.launcher(self._code / "packages")
        carried = slurm.carried(settings.variables)
        return Setup("slurm", silence, address, settings.ports, launcher, carried, defaults=defaults)

    def _ship(self) -> dict[str, object]:
        # Ray logs these, and puts them on command lines. Each worker sets the others itself, once it has started.
        settings = self._settings
        variables = {name: value for name, value in settings.variables.items() if _READ_AT_START.fullmatch(name)}
        if not settings.is_local:
            variables = USUAL_PRIORITY | variables
            self.user_code = ship_user_code(self.user_code, self._code / "user")
        if settings.py_executable or not settings.is_local:
            code = str(ship_packages(self._code / "packages"))
            theirs = variables.get("PYTHONPATH") or (os.environ.get("PYTHONPATH") if settings.is_local else None)
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, [code, theirs]))
        chosen = {"env_vars": variables, "py_executable": settings.py_executable}
        return {key: value for key, value in chosen.items() if value}

    def _local_placement(self) -> tuple[Placement, dict[str, list[str]]]:
        hardware, request = self._plan.hardware, self._plan.request
        node = Node("", node_name(), request.slots)
        return place([node], request), {"": list(hardware.gpu_ids) if self._plan.device == "cuda" else []}

    def _take_nodes(self, cluster: Cluster) -> tuple[Placement, dict[str, list[str]]]:
        resource = "GPU" if self._plan.device == "cuda" else "CPU"
        patience = _JOIN_SECONDS if self._allocation else self._settings.wait_seconds
        patience = _RAY_WAIT_SECONDS if patience is None else patience
        began, has_said = awake(), False
        # A new name, so that a folder of the same path on a node's own disk cannot pass for the shared one.
        proof = self._code / f"proof-{uuid.uuid4().hex}"
        write_whole(proof, "")
        inspection = Inspect(resource, self._needed(proof), str(self._run.folder.logs))
        try:
            while True:
                self._reports = {report.id: report for report in cluster.inspect(inspection)}
                try:
                    placement = self._best_placement()
                except Shortage as shortage:
                    missing = str(shortage)
                else:
                    counts = Counter(
                        slot.node.id for slot in {*placement.trainer, *placement.generator, *placement.teacher}
                    )
                    self._require_storage([self._reports[node] for node in counts], proof)
                    if gpus := cluster.reserve(Reserve(resource, dict(counts))):
                        return placement, gpus
                    missing = "Another job took the nodes first."
                if awake() - began >= patience or self._all_have_joined():
                    kind = ClusterLost if self._suspects(None) else NeverScheduled
                    raise kind(f"{missing} The run has waited {awake() - began:.0f} s for that.")
                if not has_said and not self._allocation:
                    self._run.listener.note("waiting", f"{missing} Waiting up to {patience:g} s.")
                has_said = True
                time.sleep(min(0.5 + (awake() - began) / 10, 15))
        finally:
            proof.unlink()

    def _all_have_joined(self) -> bool:
        full = [report for report in self._reports.values() if report.free == self._settings.gpus_per_node]
        return self._allocation is not None and len(full) >= nodes_needed(self._plan.request)

    def _needed(self, proof: Path) -> list[str]:
        interpreter = self._settings.py_executable if self._settings.kind == "ray" else None
        models = filter(None, [self._run.inputs.model, self._run.inputs.teacher])
        return [str(proof), *(str(model.folder / "config.json") for model in models), *filter(None, [interpreter])]

    def _best_placement(self) -> Placement:
        nodes = {
            Node(r.id, r.name, r.free, r.domain, r.rank): self._key(r) in self._shunned for r in self._reports.values()
        }
        try:
            return place([node for node, is_shunned in nodes.items() if not is_shunned], self._plan.request)
        except Shortage:
            return place(list(nodes), self._plan.request)

    def _require_storage(self, reports: list[NodeReport], proof: Path) -> None:
        if blind := [report for report in reports if report.unseen]:
            path = blind[0].unseen[0]
            what = f"the run folder {self._run.folder.path}" if path == str(proof) else path
            raise _unseen(what, [report.name for report in blind])

    def _settle(self, placement: Placement, gpus: dict[str, list[str]]) -> None:
        ranks, schedule, plan = [], Schedule(self._plan.recipe), self._plan
        rollout = plan.recipe.rollout
        has_later_waves = rollout.prompts > plan.groups_in_a_wave(rollout.group) * plan.engines
        # Otherwise they take turns on the cores, and each can have them all.
        roles_overlap = schedule.overlaps or (schedule.accumulates_early and has_later_waves)
        teachers = placement.teacher or (placement.trainer if "teacher" in plan.roles else [])
        roles = {"trainer": placement.trainer, "generator": placement.generator, "teacher": teachers}
        for role, slots in roles.items():
            at_once = [*placement.trainer, *placement.generator, *placement.teacher] if roles_overlap else slots
            sharing = Counter(slot.node for slot in at_once)
            self.slots[role] = []
            for rank, (node, index) in enumerate(slots):
                report, gpu = self._reports.get(node.id), gpus[node.id][index] if gpus[node.id] else None
                cores = max((report.cores if report else self._plan.hardware.cores) // sharing[node], 1)
                self.slots[role].append(
                    WorkerSlot(node.id or None, report.address if report else "127.0.0.1", gpu, cores)
                )
                ranks.append(RankPlacement(role=role, rank=rank, node=node.name, domain=node.domain, gpu=gpu))
        nodes = {slot.node: slot.address for role in roles for slot in self.slots[role]}
        scorers = [
            WorkerSlot(node, address, None, (self._reports[node] if node else self._plan.hardware).cores)
            for node, address in nodes.items()
        ]
        self.slots["scorer"] = scorers[: most_scorers(self._plan.recipe)]
        self._run.listener.ranks_placed(ranks, list(placement.warnings))


def _unseen(what: str, nodes: Collection[str]) -> BadInput:
    return BadInput(
        f"{len(nodes)} node(s) cannot see {what}: {some_of(nodes)}. "
        "`output` and the model (or HF_HOME) must be on storage that every node mounts at the same path."
    )
