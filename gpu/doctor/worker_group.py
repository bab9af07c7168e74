"""New worker processes for one check, on the reserved nodes. They share one time limit, and are killed at the end."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic

from gpu.cluster.actor import WorkerRaised
from gpu.cluster.calls import Invocation, build, invocation
from gpu.cluster.client import Cluster, ClusterLost, OutOfTime, WorkerLost
from gpu.cluster.context import RunContext
from gpu.cluster.messages import Spawn
from gpu.cluster.reservation import Reservation, WorkerSlot
from gpu.doctor.results import TimedOut, log_tail
from gpu.processes.variables import worker_environment
from gpu.workers.groups import Result, Worker
from grpo.planning.plan import Plan


class CheckWorkers(Generic[Worker]):
    def __init__(self, cluster: Cluster, hosts: dict[str, str], run: RunContext, seconds: float) -> None:
        self._cluster, self._run, self.hosts = cluster, run, hosts
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def call(self, call: Callable[[Worker, int], Result]) -> list[Result]:
        """As `WorkerManager.call`."""
        return self.invoke([invocation(call, rank) for rank in range(len(self.hosts))])

    def call_first(self, call: Callable[[Worker, int], Result]) -> Result:
        result: Result = self.invoke([invocation(call, 0)])[0]
        return result

    def invoke(self, invocations: Sequence[Invocation]) -> list[Any]:
        """Runs invocation `i` on rank `i`. Any further ranks are not called."""
        calls, method = dict(zip(self.hosts, invocations, strict=False)), invocations[0].method
        try:
            results = self._cluster.collect(self._cluster.submit(calls), self._deadline - time.monotonic())
        except OutOfTime as fault:
            waited_for = f"{self._describe(fault.worker)} was still in `{method}`"
            raise TimedOut(
                f"It did not finish within {self._seconds:g} s: {waited_for}.\n{self._log(fault.worker)}"
            ) from None
        except WorkerLost as fault:
            happened = str(fault).replace(fault.worker, self._describe(fault.worker), 1)
            raise WorkerRaised(f"{happened}\n{self._log(fault.worker)}") from None
        raised = [(name, result) for name, result in results.items() if isinstance(result, Exception)]
        # Prefer grpoflow's own error: the other ranks' exceptions are usually just its consequences.
        for name, error in sorted(raised, key=lambda pair: isinstance(pair[1], WorkerRaised)):
            is_foreign = isinstance(error, WorkerRaised)
            raise WorkerRaised(f"The worker {self._describe(name)} raised {error}") if is_foreign else error
        return [results[name] for name in calls]

    def _describe(self, name: str) -> str:
        return f"{name} on {self.hosts[name]}"

    def _log(self, name: str) -> str:
        return log_tail(_log_file(self._run, name))


@contextmanager
def worker_group(
    run: RunContext,
    reservation: Reservation,
    check: str,
    slots: Sequence[WorkerSlot],
    seconds: float,
    make: Callable[[Plan, str], Worker],
) -> Iterator[CheckWorkers[Worker]]:
    """`make` is called in each new process, with the plan and the node's address."""
    settings, cluster, spawns = run.plan.recipe.cluster, reservation.open(), []
    is_local, by_ipc = settings.is_local, run.plan.refit == "CUDA IPC"
    for rank, slot in enumerate(slots):
        name = f"{check.replace(' ', '-')}-{rank}"
        env = worker_environment("trainer", rank, slot.gpu, slot.cores, is_local=is_local, uses_cuda_ipc=by_ipc)
        spawns.append(Spawn(name, slot.node, _log_file(run, name), run.inputs.workdir, env | settings.variables))
    try:
        started = dict(zip((spawn.worker for spawn in spawns), cluster.spawn(spawns), strict=True))
        try:
            group = CheckWorkers[Worker](cluster, {name: host for name, (host, _) in started.items()}, run, seconds)
            group.invoke([build(make, run.plan, slot.address) for slot in slots])
            yield group
        finally:
            try:
                cluster.stop({name: pid for name, (_, pid) in started.items()})
            except ClusterLost:  # The check's own outcome stands, and the next check starts Ray again.
                reservation.close_cluster()
    except ClusterLost:
        reservation.close_cluster()
        raise


def _log_file(run: RunContext, worker: str) -> Path:
    return run.folder.logs / f"{worker}.log"
