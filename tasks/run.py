"""An open run, as the stages get it. Its folder is its only memory."""

from collections.abc import Callable
from functools import cached_property

from checkpoints.inputs import Inputs, Survey
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.run_log import RunLog
from grpo.config.gates import reason_to_stop
from grpo.errors import GateFailed
from grpo.planning.plan import Plan
from grpo.planning.run_clock import RunClock
from grpo.planning.schedule import Schedule
from tasks.batches import EvaluationBatches, TrainingBatches


class Run:
    """A plain class, because Prefect walks through every field of a dataclass each time a task gets one."""

    def __init__(
        self, inputs: Inputs, folder: RunFolder, earlier: RunRecord | None, survey: Callable[[], Survey]
    ) -> None:
        self.inputs, self.recipe, self.folder, self._survey = inputs, inputs.recipe, folder, survey
        record = earlier or RunRecord(model=inputs.model, fingerprints=inputs.fingerprints, recipe=inputs.recipe)
        self.log = RunLog(folder, record, self.recipe)
        self.schedule, self.clock = Schedule(self.recipe), RunClock(self.recipe.recovery.timeouts.run)

    @cached_property
    def survey(self) -> Survey:
        """Made on demand, so that a run with only its publication left needs no GPU."""
        return self._survey()

    @property
    def plan(self) -> Plan:
        return self.survey.plan

    @cached_property
    def rollouts(self) -> TrainingBatches:
        return TrainingBatches(self.inputs, self.survey, self.folder, self.log)

    @cached_property
    def evaluations(self) -> EvaluationBatches:
        return EvaluationBatches(self.inputs, self.survey, self.folder, self.log)

    def remaining_steps(self) -> range:
        if self.log.record.state == "completed":
            return range(0)
        return self.schedule.remaining_steps(self.log.metrics, self.folder.checkpoints.steps())

    def require_gates_to_hold(self) -> None:
        if reason := reason_to_stop(self.recipe.stop_if, self.log.metrics):
            raise GateFailed(f"`stop_if` has stopped the run: {reason} To go on regardless, change that gate.")
