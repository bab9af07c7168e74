"""The run's worker processes: starts missing ones, calls them under time limits, and drops those that fail."""

import itertools
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from checkpoints.run import Run
from checkpoints.run_folder import Role, WorkerRecord
from gpu.cluster.actor import BUILD, WorkerRaised
from gpu.cluster.local import ClusterLost, LocalCluster, OutOfTime, WorkerLost
from gpu.time_limits import Limit, TimeLimits
from grpo.errors import RetriesSpent


@dataclass(eq=False)
class Process:
    name: str
    records: list[WorkerRecord]
    """One for each role that it has."""
    version: int | None = None
    """Of the weights that it holds."""
    is_generating: bool = False
    """Whether its generator has started."""


@dataclass(frozen=True)
class Post:
    """A place in the plan. The process that fills it can be replaced."""

    roles: tuple[Role, ...]
    rank: int = 0


class Crew:
    def __init__(self, run: Run) -> None:
        self._run, self._settings, plan = run, run.recipe.recovery, run.plan
        self.trainer = Post(("trainer", "generator") if plan.shares_weights else ("trainer",))
        self.generator = self.trainer if plan.shares_weights else Post(("generator",))
        self.scorer = Post(("scorer",))
        self.processes: dict[Post, Process] = {}
        self._cluster: LocalCluster | None = None
        self._limits = TimeLimits(self._settings.timeouts)

    def fill(self) -> None:
        """Gives every post a process. On a GPU the models load later, one after the other."""
        vacant = [
            post for post in dict.fromkeys([self.trainer, self.generator, self.scorer]) if post not in self.processes
        ]
        if not vacant:
            return
        run, plan = self._run, self._run.plan
        names = {post: self._next_name(post) for post in vacant}
        share = 0.0 if plan.device == "cpu" else 1.0 if plan.shares_weights else 0.5
        try:
            if self._cluster is None:
                self._cluster = LocalCluster(
                    int(share > 0), run.folder.logs / "ray.log", self._settings.silence_seconds
                )
            gpus = {name: 0.0 if post == self.scorer else share for post, name in names.items()}
            # Ray would give a worker one thread.
            threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(plan.hardware.cores))}
            places = self._cluster.spawn(gpus, run.folder.logs, run.inputs.workdir, threads)
        except ClusterLost:
            self.release()
            raise
        for post, name in names.items():
            host, pid = places[name]
            records = [
                WorkerRecord(role=r, rank=post.rank, host=host, pid=pid, log=f"logs/{name}.log") for r in post.roles
            ]
            self.processes[post] = Process(name, records)
        self._record_workers()
        scorer = ("gpu.scorers.scorer:Scorer", run.inputs.rewards, plan.scorers)
        model = ("gpu.model_worker:ModelWorker", run.inputs.model.folder, plan, self._cluster.scratch)
        self.call_each("start", BUILD, {post: scorer if post == self.scorer else model for post in vacant})

    def call(self, limit: Limit, post: Post, method: str, *arguments: Any) -> Any:
        return self.call_each(limit, method, {post: arguments})[0]

    def call_each(self, limit: Limit, method: str, arguments: Mapping[Post, tuple[Any, ...]]) -> list[Any]:
        assert self._cluster
        calls = {self.processes[post].name: (method, given) for post, given in arguments.items()}
        began, kind = time.monotonic(), (method, self._run.stage)
        try:
            results = self._cluster.call(calls, self._limits.seconds(limit, kind))
            for name, result in zip(calls, results, strict=True):
                if isinstance(result, Exception):
                    self._blame(name)
                    raise WorkerLost(name, f"raised {result}") if isinstance(result, WorkerRaised) else result
        except ClusterLost:
            self.release()
            raise
        except Exception as fault:
            if isinstance(fault, WorkerLost):
                self._blame(fault.worker)
            # All of them: what hit one may have hit the others, and each may have stopped halfway through its work.
            for post in arguments:
                self.drop(post)
            if isinstance(fault, OutOfTime) and self._limits.overran_again(kind):
                advice = f"So did the one before. If it is only slow, raise `recovery.timeouts.{limit}`."
                raise RetriesSpent(f"{fault} {advice}") from None
            raise
        self._limits.finished(kind, time.monotonic() - began)
        return results

    def drop(self, post: Post) -> None:
        process = self.processes.pop(post, None)
        if process and self._cluster:
            try:
                self._cluster.stop(process.name, process.records[0].pid)
            except ClusterLost:
                self.release()

    def release(self) -> None:
        cluster, self._cluster = self._cluster, None
        self.processes.clear()
        if cluster:
            cluster.close()

    def _blame(self, name: str) -> None:
        process = next(process for process in self.processes.values() if process.name == name)
        self._run.first_failed_worker = self._run.first_failed_worker or process.records[0]

    def _next_name(self, post: Post) -> str:
        names = (f"{post.roles[0]}-{post.rank}-attempt-{attempt}" for attempt in itertools.count(1))
        return next(name for name in names if not (self._run.folder.logs / f"{name}.log").exists())

    def _record_workers(self) -> None:
        self._run.update(workers=[record for process in self.processes.values() for record in process.records])
