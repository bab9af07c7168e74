"""The doctor's checks in their order, each with its time limit and its usual remedy."""

import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from gpu.cluster import slurm
from gpu.cluster.actor import WorkerRaised
from gpu.cluster.client import ClusterLost, WorkerLost
from gpu.doctor import rank_checks, refit_check
from gpu.doctor.results import LeftOut, Result, TimedOut, log_tail
from gpu.doctor.session import Session
from gpu.machine.cards import are_hidden
from gpu.machine.fault import MachineFault
from grpo.config.recipe import Recipe
from grpo.errors import BadInput, PermanentError, Unavailable

_PLANNING_SECONDS = 120
_IF_SLOW = "If the machine is only slow, raise `--time-limit`."
_FORESEEN = (PermanentError, Unavailable, WorkerRaised, WorkerLost, ClusterLost)


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[["_Examination", float], str]
    seconds: float
    remedy: str
    """Shown if the check's error has no remedy of its own."""


def examine(
    recipe: Recipe, report: Callable[[Result], object], *, whole_machine: bool = False, time_limit: float | None = None
) -> list[Result]:
    """Reports each result as it comes. `whole_machine` takes every GPU, in place of the recipe's workers."""
    with ExitStack() as cleanup:
        examination = _Examination(Session(recipe, cleanup), time_limit)
        examination.prepare(whole_machine)
        for check in CHECKS:
            report(examination.run(check))
        return list(examination.results.values())


class _Examination:
    def __init__(self, session: Session, time_limit: float | None) -> None:
        self._session, self._time_limit, self._cluster = session, time_limit, session.recipe.cluster
        self._planning_fault: Exception | None = None
        self._began = time.monotonic()
        self.results: dict[str, Result] = {}

    def prepare(self, whole_machine: bool) -> None:
        """Raises if no machine could run the recipe. Other errors are reported later, by the `reservation` check."""
        try:
            self._session.prepare(whole_machine, max(self._time_limit or 0, _PLANNING_SECONDS))
        except Exception as fault:
            if type(fault) is BadInput:
                raise
            self._planning_fault = fault

    def run(self, check: Check) -> Result:
        name = check.name
        try:
            detail = check.run(self, self._time_limit or check.seconds)
            result = Result(name, "pass", detail, self._lap())
        except LeftOut as reason:
            result = Result(name, "skip", str(reason), self._lap())
        except Exception as fault:
            result = self._failure(check, fault)
        self.results[name] = result
        return result

    def reservation(self, _: float) -> str:
        """Ignores the time limit: Ray's start has its own, and `cluster.wait_seconds` bounds the wait for nodes."""
        if self._planning_fault:
            raise self._planning_fault
        run, reservation = self._session.run, self._session.workers.reservation
        if self._cluster.kind == "slurm":
            slurm.require_accepted(run.plan)
        reservation.open()
        slots = f"{run.plan.request.slots} {'GPU(s)' if run.plan.device == 'cuda' else 'CPU worker(s)'}"
        nodes = len({slot.node for slots in reservation.slots.values() for slot in slots})
        where = "this machine" if self._cluster.is_local else f"{nodes} node(s) of the {self._cluster.kind} cluster"
        return " ".join([f"Ray runs, with {slots} on {where}.", *self._session.listener.warnings])

    def driver(self, seconds: float) -> str:
        self._require_gpus()
        plan, is_local = self._session.plan, self._cluster.is_local
        arguments = plan.request.slots if plan and is_local else None, bool(plan) or self._cluster.device == "cuda"
        return self._on_every_node("driver", "gpu.doctor.driver_check:driver", arguments, seconds)

    def compiler(self, seconds: float) -> str:
        if not self._uses_gpus():
            raise LeftOut("Only a run on GPUs needs Triton, a C compiler and Python's headers.")
        return self._on_every_node("compiler", "gpu.doctor.node_checks:compiler", (), seconds)

    def disk(self, seconds: float) -> str:
        return self._on_every_node("disk", "gpu.doctor.node_checks:disk", (self._session.storage,), seconds)

    def shared_memory(self, seconds: float) -> str:
        plan = self._session.plan
        several = bool(plan and plan.device == "cuda" and plan.request.slots > 1 and self._cluster.gpus_per_node != 1)
        return self._on_every_node("shared memory", "gpu.doctor.node_checks:shared_memory", (several,), seconds)

    def collectives(self, seconds: float) -> str:
        self._require_reservation()
        return rank_checks.collectives(self._session.run, self._session.workers.reservation, seconds)

    def gradient(self, seconds: float) -> str:
        self._require_reservation()
        return rank_checks.gradient(self._session.run, self._session.workers.reservation, seconds)

    def checkpoint(self, seconds: float) -> str:
        self._require_reservation()
        return rank_checks.checkpoint(self._session.run, self._session.workers.reservation, seconds)

    def refit(self, seconds: float) -> str:
        """It comes last, because its workers stay until the reservation is released."""
        self._require_reservation()
        return refit_check.refit(self._session.run, self._session.workers, self._session.listener, seconds)

    def _on_every_node(self, name: str, function: str, arguments: tuple[object, ...], seconds: float) -> str:
        if not self._cluster.is_local:
            self._require_reservation()
        return self._session.on_every_node(name, function, arguments, seconds)

    def _require_reservation(self) -> None:
        if self.results["reservation"].status != "pass":
            raise LeftOut("It needs the reservation, which failed.")

    def _require_gpus(self) -> None:
        if self._cluster.device == "cpu":
            raise LeftOut("`cluster.device` is cpu.")
        if self._session.plan and self._session.plan.device == "cpu":
            raise LeftOut("CUDA_VISIBLE_DEVICES hides all GPUs." if are_hidden() else "This machine has no NVIDIA GPU.")

    def _uses_gpus(self) -> bool:
        if self._cluster.is_local:
            return self.results["driver"].status != "skip"
        return self._cluster.device != "cpu"

    def _failure(self, check: Check, fault: Exception) -> Result:
        detail, _, log = (fault.finding if isinstance(fault, MachineFault) else str(fault)).partition("\n")
        remedy = (isinstance(fault, MachineFault) and fault.remedy) or check.remedy
        logs = [log, *getattr(fault, "__notes__", ())]
        if isinstance(fault, TimedOut):
            remedy = f"{remedy} {_IF_SLOW}"
        elif isinstance(fault, ClusterLost):
            detail = detail.partition(" Ray's output is in")[0]  # That file is about to be removed.
            logs.append(log_tail(self._session.run.folder.logs / "ray.log"))
        elif not isinstance(fault, _FORESEEN):
            detail, logs = f"{type(fault).__name__}: {detail}", ["".join(traceback.format_exception(fault))]
        return Result(check.name, "fail", detail, self._lap(), remedy, "\n".join(filter(None, logs)).strip() or None)

    def _lap(self) -> float:
        began, self._began = self._began, time.monotonic()
        return round(self._began - began, 1)


CHECKS = (
    Check(
        "reservation",
        _Examination.reservation,
        0,
        "See that Ray can start, and that the machines have what the recipe's workers ask for.",
    ),
    Check("driver", _Examination.driver, 90, "See what `nvidia-smi` and `dmesg` say, and reboot if they show a fault."),
    Check("compiler", _Examination.compiler, 60, "Install gcc and Python's headers, or set CC to a C compiler."),
    Check("disk", _Examination.disk, 60, "See that the storage is mounted and answers, or choose another `output`."),
    Check("shared memory", _Examination.shared_memory, 60, "Mount a tmpfs of at least 1 GB at /dev/shm."),
    Check(
        "collectives",
        _Examination.collectives,
        120,
        "In `cluster.env`, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the network between the nodes, and "
        "NCCL_DEBUG=INFO to see more. If it hangs within one machine, try NCCL_P2P_DISABLE=1.",
    ),
    Check(
        "gradient",
        _Examination.gradient,
        240,
        "Install the locked versions of torch and transformers. Try `trainer.compile=false`, then "
        "`model.dtype=float32`, then another GPU.",
    ),
    Check(
        "checkpoint",
        _Examination.checkpoint,
        180,
        "See that the storage beside `output` has room, and that every node at once reads what another has written.",
    ),
    Check(
        "refit",
        _Examination.refit,
        300,
        "Look at `generator.vllm`, or try `generator.backend=torch` or `model.dtype=float32`.",
    ),
)
