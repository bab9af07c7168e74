"""Bundles the worker manager with what the stages use it through: pipeline, recovery, saves and compactions."""

from gpu.cluster.context import RunContext
from gpu.workers.manager import WorkerManager
from tasks.compaction import Compactions
from tasks.pipeline import Pipeline
from tasks.recovery import Recovery
from tasks.run import Run
from tasks.saves import Saves


class Workers:
    def __init__(self, run: Run) -> None:
        run.watch_the_model()
        context = RunContext(run.inputs, run.plan, run.folder, run.clock, run.log, run.require_to_go_on)
        self.manager = manager = WorkerManager(context)
        self.saves = Saves(run, manager)
        self.recovery = Recovery(run, manager, self.saves)
        self.compactions = Compactions(
            manager, [run.rollouts, *([run.evaluations] if run.inputs.data.eval else [])], run.log
        )
        self.pipeline = Pipeline(run, context, manager, self.recovery, self.compactions)

    def release(self, *, is_stop: bool = False) -> None:
        self.manager.release()
        self.saves.abandon()
        self.pipeline.forget()
        self.compactions.finish_without_workers(is_stop=is_stop)
