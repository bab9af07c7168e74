"""New worker processes for one check, on the reserved nodes. They share one time limit, and are killed at the end."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from checkpoints.run import Run
from gpu.cluster.actor import BUILD, WorkerRaised
from gpu.cluster.client import Cluster, ClusterLost, OutOfTime, WorkerLost
from gpu.cluster.messages import Spawn
from gpu.cluster.reservation import Reservation, WorkerSlot
from gpu.doctor.results import TimedOut, log_tail
from gpu.processes.variables import worker_environment
from gpu.workers.rendezvous import GroupRank


class CheckWorkers:
    def __init__(self, cluster: Cluster, hosts: dict[str, str], run: Run, seconds: float) -> None:
        self._cluster, self._run, self.hosts = cluster, run, hosts
        self._seconds, self._deadline = seconds, time.monotonic() + seconds

    def build(self, class_name: str, arguments: Sequence[tuple[Any, ...]]) -> None:
        self.call(BUILD, [(class_name, *own) for own in arguments])

    def call_all(self, method: str, *arguments: Any) -> list[Any]:
        return self.call(method, [arguments] * len(self.hosts))

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """On as many ranks as there are `arguments`."""
        calls = {name: (method, own) for name, own in zip(self.hosts, arguments, strict=False)}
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
        # One of our own faults tells more than what it made the other ranks raise.
        for name, error in sorted(raised, key=lambda pair: isinstance(pair[1], WorkerRaised)):
            is_foreign = isinstance(error, WorkerRaised)
            raise WorkerRaised(f"The worker {self._describe(name)} raised {error}") if is_foreign else error
        return [results[name] for name in calls]

    def join(self) -> None:
        """Makes the workers, which are each a `Rank`, one group in torch.distributed."""
        size, folder = len(self.hosts), self._cluster.scratch if self._run.recipe.cluster.is_local else None
        rendezvous = self.call("host_rendezvous", [(folder,)])[0] if size > 1 else None
        self.call("join", [(GroupRank(rank, size, rendezvous, "doctor"),) for rank in range(size)])

    def _describe(self, name: str) -> str:
        return f"{name} on {self.hosts[name]}"

    def _log(self, name: str) -> str:
        return log_tail(_log_file(self._run, name))


@contextmanager
def worker_group(
    run: Run, reservation: Reservation, check: str, sites: Sequence[WorkerSlot], seconds: float
) -> Iterator[CheckWorkers]:
    settings, cluster, spawns = run.recipe.cluster, reservation.open(), []
    is_local, by_ipc = settings.is_local, run.plan.refit == "CUDA IPC"
    for rank, site in enumerate(sites):
        name = f"{check.replace(' ', '-')}-{rank}"
        env = worker_environment("trainer", rank, site.gpu, site.cores, is_local=is_local, uses_cuda_ipc=by_ipc)
        spawns.append(Spawn(name, site.node, _log_file(run, name), run.inputs.workdir, env | settings.variables))
    try:
        started = dict(zip((spawn.worker for spawn in spawns), cluster.spawn(spawns), strict=True))
        try:
            yield CheckWorkers(cluster, {name: host for name, (host, _) in started.items()}, run, seconds)
        finally:
            try:
                cluster.stop({name: pid for name, (_, pid) in started.items()})
            except ClusterLost:  # The check's own outcome stands, and the next check starts Ray again.
                reservation.close_cluster()
    except ClusterLost:
        reservation.close_cluster()
        raise


def _log_file(run: Run, worker: str) -> Path:
    return run.folder.logs / f"{worker}.log"
