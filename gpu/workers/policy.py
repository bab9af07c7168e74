"""The workers that hold the model: starts them, lets them take turns on a GPU, and has them train and refit."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from checkpoints.journal.entry import Entry, StoredGroup
from gpu.generators.jobs import GenerationJob
from gpu.refit.coordination import ModelWorkerGroup, Refits
from gpu.workers.instalments import Instalments
from gpu.workers.manager import WorkerManager
from gpu.workers.rendezvous import GroupRank
from grpo.algorithm.batch import training_batch
from grpo.data.problems import SetId
from grpo.errors import Damaged
from grpo.planning.plan import Plan
from grpo.turns.calls import Schemas

# The version of an engine whose weights, as it has loaded and rounded them, equal none of the trainer's.
_NEEDS_REFIT = -1


class PolicyWorkers:
    def __init__(self, manager: WorkerManager, plan: Plan, on_early_fault: Callable[[Exception], None]) -> None:
        self._manager, self._first_plan, self._refits = manager, plan, Refits(manager, plan)
        self._on_early_fault = on_early_fault
        self._instalments: Instalments | None = None
        self.plan = plan
        """With the memory settings that the workers have, or are to get."""

    @property
    def trainers(self) -> ModelWorkerGroup:
        if (trainers := self._manager.trainers) is None:  # By another call's fault.
            raise ConnectionError("The trainers were lost.")
        return trainers

    def engines_with(self, version: int) -> list[ModelWorkerGroup]:
        return [engine for engine in self._manager.engines if engine.has_engine and engine.version == version]

    def choose_fit(self, microbatch_limit: int | None) -> None:
        """All trainers need the same, so on other nodes the GPU with the least room decides."""
        plan = self._first_plan
        if any(engine.has_engine for engine in self._manager.engines):  # It has taken its memory by the last fit.
            return
        if plan.device == "cuda" and not plan.recipe.cluster.is_local:
            found = self._manager.call("start", self.trainers, lambda trainer, _: trainer.hardware())
            plan = plan.on(min(found, key=lambda own: own.gpu.free_bytes if own.gpu else 0), role="trainer")
        self.plan = plan.with_microbatch_limit(microbatch_limit)

    def verify_checkpoint(self, checkpoint: Path) -> None:
        """Raises `Damaged`. Each trainer hashes a part of the files."""
        trainers, size = self.trainers, self.plan.recipe.trainer.workers
        found = self._manager.call("start", trainers, lambda own, rank: own.verify_checkpoint(checkpoint, rank, size))
        if damage := next(filter(None, found), None):
            raise Damaged(damage)

    def start_trainers(self, checkpoint: Path | None, version: int) -> dict[str, Any]:
        """Returns the backend's own settings."""
        manager, fit = self._manager, self.plan.fit
        for engine in manager.engines:
            if engine.is_refitting and self.plan.request.colocated:  # Half awake, it can neither sleep nor make room.
                manager.drop(engine)
        self.put_engines_to_sleep()
        trainers = self.trainers
        places = self._places(trainers)
        settings = manager.call(
            "start", trainers, lambda own, at: own.start_trainer(checkpoint, version, places[at], fit)
        )
        trainers.version = version
        return settings[0]

    def start_engines(self) -> None:
        """Those that are missing. The trainers must have started."""
        manager, fit = self._manager, self.plan.fit
        manager.fill("generator")
        if not (new := [engine for engine in manager.engines if not engine.has_engine]):
            return
        # vLLM starts only if its whole share of the GPU is free, and a refit may have been cut short.
        if has_trainers := "trainer" in self.plan.roles:
            manager.call("start", self.trainers, lambda trainer, _: trainer.release_memory())
        code, places = manager.reservation.user_code.turns, [self._places(engine) for engine in new]

        def start(engine: ModelWorkerGroup, own: list[GroupRank]) -> Any:
            return manager.submit(engine, lambda worker, rank: worker.start_generator(own[rank], code, fit))

        starts = [*map(start, new, places)]
        manager.wait("start", "start_generator", lambda: [call for call in starts if not call.is_over])
        for engine in (call.group for call in starts if not call.fault):
            engine.has_engine = True
            if not self.plan.shares_weights:
                engine.version = _NEEDS_REFIT if self.plan.narrows_files and has_trainers else 0
        manager.finish("start", starts)

    def put_engines_to_sleep(self) -> None:
        """If they share the trainers' GPUs. Their weights are then gone, so they need a refit even for version 0."""
        if self.plan.request.colocated and not self.plan.shares_weights:
            awake = [engine for engine in self._manager.engines if engine.version is not None]
            for engine in awake:
                engine.version = None
            self._manager.call_each("refit", awake, lambda engine, _: engine.sleep())

    def train_early(self, step: int, journal: Path, scored: Collection[StoredGroup]) -> None:
        """Returns at once. Trainers that are not ready for the step are left to the stage that trains."""
        if self._manager.trainers and self.trainers.version == step - 1:
            self._instalments_of(step, journal).offer(scored)

    def train(self, step: int, journal: Path, entry: Entry | None) -> dict[str, float]:
        """Returns the step's metrics. A skipped step has neither an entry nor metrics."""
        groups, trainers = entry.groups if entry else [], self.trainers
        chosen = {summary.id for summary in training_batch([group.summary for group in groups], self.plan.recipe)}
        metrics = self._instalments_of(step, journal).finish([group for group in groups if group.summary.id in chosen])
        trainers.version = step
        return metrics

    def write_demonstrations(
        self, job: GenerationJob, positions: Sequence[int], tools: Mapping[SetId, Schemas], *, with_logprobs: bool
    ) -> list[StoredGroup]:
        """Each replica takes its share of the rows."""
        settings = self.plan.recipe.trainer
        shares = [
            positions[settings.megatron.replica_of(rank, settings.workers) :: settings.replicas]
            for rank in range(settings.workers)
        ]
        written = self._manager.call(
            "generate",
            self.trainers,
            lambda own, at: (own.measure_demonstrations if with_logprobs else own.write_demonstrations)(
                job, shares[at], tools
            ),
        )
        return [group for own in written for group in own]

    def refit(self) -> None:
        """Gives every engine the trainers' weights."""
        if not self.plan.shares_weights:
            self._refits.refit(self.trainers, self._manager.engines)

    def _instalments_of(self, step: int, journal: Path) -> Instalments:
        if not self._instalments or (self._instalments.trainers, self._instalments.step) != (self.trainers, step):
            self._instalments = Instalments(
                self._manager, self.plan, self.trainers, journal, step, self._on_early_fault
            )
        return self._instalments

    def _places(self, group: ModelWorkerGroup) -> list[GroupRank]:
        size, folder = len(group.names), self._manager.reservation.rendezvous_folder
        if size == 1 or (group is self._manager.trainers and group.version is not None):  # Its ranks have met already.
            return [GroupRank(rank, size) for rank in range(size)]
        rendezvous = self._manager.call_first("start", group, lambda worker: worker.host_rendezvous(folder))
        return [GroupRank(rank, size, rendezvous) for rank in range(size)]
