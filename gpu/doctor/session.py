"""What the checks share: a scratch folder with the tiny model, its plan, and one reservation."""

import os
import sys
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from checkpoints.inputs import read_inputs
from checkpoints.run_folder import RunFolder
from gpu.cluster.context import RunContext
from gpu.cluster.reservation import WorkerSlot
from gpu.cluster.shipping import ship_packages
from gpu.doctor.builders import node_worker
from gpu.doctor.child_process import ChildProcesses
from gpu.doctor.listener import DoctorListener
from gpu.doctor.tiny_model import write_tiny_model
from gpu.doctor.tiny_recipe import tiny_recipe
from gpu.doctor.worker_group import worker_group
from gpu.machine.fault import MachineFault
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import child_environment
from gpu.workers.manager import WorkerManager
from grpo.config.recipe import Recipe
from grpo.errors import BadInput, StorageFailed, some_of
from grpo.planning.plan import Plan
from grpo.planning.run_clock import RunClock

# Extra time for a node's worker, so that it can report that its child process timed out.
_REPORTING_SECONDS = 60


class Session:
    def __init__(self, recipe: Recipe, cleanup: ExitStack) -> None:
        self.recipe, self._cleanup = recipe, cleanup
        self.storage = next(folder for folder in Path(recipe.output).parents if os.path.exists(folder))  # noqa: PTH110
        self.plan: Plan | None = None
        self.listener = DoctorListener()
        self._children = self._local_children()

    def prepare(self, whole_machine: bool, seconds: float) -> None:
        """Writes the model and makes the plan. It reserves nothing yet."""
        try:
            tiny = self._write_model(self.storage)
        except (OSError, StorageFailed) as error:
            if not self.recipe.cluster.is_local:
                raise MachineFault(
                    f"The doctor cannot write to {self.storage}: {error}", "Mend that, or choose another `output`."
                ) from None
            tiny = self._write_model(None)  # The `disk` check reports this. The rest can use a temporary folder.
        self.plan, fault = self._children.call("gpu.doctor.planning:plan_doctor", (tiny, whole_machine), seconds)
        if fault:
            raise fault
        assert self.plan
        (folder := RunFolder(Path(tiny.output))).logs.mkdir(parents=True)
        inputs = read_inputs(self.plan.recipe, Path.cwd(), None)
        self.run = RunContext(inputs, self.plan, folder, RunClock(None), self.listener)
        self.workers = WorkerManager(self.run)
        self._cleanup.callback(self.workers.release)

    def on_every_node(self, check: str, function: str, arguments: tuple[Any, ...], seconds: float) -> str:
        """Calls `module:function` in a new process on each node, and sums up what they say."""
        if self.recipe.cluster.is_local:  # Without Ray or a plan, so that it can show why those fail.
            found, fault = self._children.call(function, arguments, seconds)
            if fault:
                raise fault
            return str(found)
        slots = self._node_slots()
        limit = seconds + _REPORTING_SECONDS
        with worker_group(self.run, self.workers.reservation, check, slots, limit, node_worker) as group:
            results = group.call(lambda worker, _: worker.call(function, arguments, seconds))
            outcomes = list(zip(group.hosts.values(), results, strict=True))
        if faults := [(host, fault) for host, (_, fault) in outcomes if fault]:
            (first, fault), hosts = faults[0], some_of((host for host, _ in faults), 10)
            where = f"It fails on {len(faults)} of {len(slots)} node(s): {hosts}. On {first}:"
            if isinstance(fault, MachineFault):
                raise MachineFault(f"{where} {fault.finding}", fault.remedy)
            raise type(fault)(f"{where} {fault}")
        first, (found, _) = outcomes[0]
        return f"All {len(slots)} node(s) pass. On {first}: {found}"

    def _node_slots(self) -> list[WorkerSlot]:
        """One slot for each node, with all the GPUs that are reserved there."""
        reservation = self.workers.reservation
        reservation.open()
        nodes: dict[str | None, list[WorkerSlot]] = {}
        for slot in reservation.slots["trainer"] + reservation.slots["generator"]:
            nodes.setdefault(slot.node, []).append(slot)
        return [
            WorkerSlot(
                node, slots[0].address, ",".join(dict.fromkeys(s.gpu for s in slots if s.gpu)) or None, slots[0].cores
            )
            for node, slots in nodes.items()
        ]

    def _write_model(self, parent: Path | None) -> Recipe:
        tiny = tiny_recipe(self.recipe, self._new_scratch(parent))
        write_tiny_model(tiny)
        return tiny

    def _new_scratch(self, parent: Path | None) -> Path:
        scratch = (parent or Path(tempfile.gettempdir())) / f".grpoflow-doctor-{uuid.uuid4().hex[:8]}"
        scratch.mkdir()  # With a run folder's permissions, as a cluster's workers may be another user's.
        # An idle process, only so that its supervisor removes the folder even if the doctor is killed.
        idle = Supervised(
            [sys.executable, "-c", "import signal; signal.pause()"], env=os.environ, log=None, scratch=scratch
        )
        self._cleanup.callback(idle.close)
        return scratch

    def _local_children(self) -> ChildProcesses:
        """On a local cluster, child processes use the workers' Python and environment. Otherwise they see no GPU."""
        cluster, env = self.recipe.cluster, child_environment() | self.recipe.cluster.variables
        if not cluster.is_local:
            return ChildProcesses(None, child_environment() | {"CUDA_VISIBLE_DEVICES": "-1"})
        if cluster.py_executable:
            if not os.access(cluster.py_executable, os.X_OK):
                raise BadInput(f"`cluster.py_executable`: {cluster.py_executable} is no program.")
            paths = [str(ship_packages(self._new_scratch(None) / "code")), env.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return ChildProcesses(cluster.py_executable, env)
