"""An open run, as the stages get it. Its folder is its only memory."""

import threading
from collections.abc import Callable
from functools import cached_property

from checkpoints.files import require_held, require_room
from checkpoints.inputs import Inputs, Survey
from checkpoints.model_watch import ModelWatch
from checkpoints.run_folder import RunFolder, RunRecord
from checkpoints.run_log import RunLog
from checkpoints.space import require_room_for_temporary_files
from grpo.config.gates import reason_to_stop
from grpo.errors import GateFailed, RunCancelled
from grpo.planning.plan import Plan
from grpo.planning.run_clock import RunClock
from grpo.planning.schedule import Schedule
from tasks.batches import EvaluationBatches, TrainingBatches
from tasks.partial_batches import PartialBatches


class Run:
    """A plain class, because Prefect walks through every field of a dataclass each time a task gets one."""

    def __init__(
        self, inputs: Inputs, folder: RunFolder, earlier: RunRecord | None, survey: Callable[[], Survey]
    ) -> None:
        self.inputs, self.recipe, self.folder, self._survey = inputs, inputs.recipe, folder, survey
        record = earlier or RunRecord(model=inputs.model, fingerprints=inputs.fingerprints, recipe=inputs.recipe)
        self.log = RunLog(folder, record, self.recipe)
        self.schedule, self.clock = Schedule(self.recipe), RunClock(self.recipe.recovery.timeouts.run)
        self.cancellation = threading.Event()
        self._model_watches: list[ModelWatch] = []

    @cached_property
    def survey(self) -> Survey:
        """Made on demand, so that a run with only its publication left needs no GPU."""
        return self._survey()

    @property
    def plan(self) -> Plan:
        return self.survey.plan

    @cached_property
    def rollouts(self) -> TrainingBatches:
        kind = PartialBatches if self.recipe.rollout.partial else TrainingBatches
        return kind(self.inputs, self.survey, self.folder, self.log)

    @cached_property
    def evaluations(self) -> EvaluationBatches:
        return EvaluationBatches(self.inputs, self.survey, self.folder, self.log)

    def remaining_steps(self) -> range:
        if self.log.record.state == "completed":
            return range(0)
        return self.schedule.remaining_steps(self.log.metrics, self.folder.checkpoints.steps())

    def watch_the_model(self) -> None:
        models = {"base model": self.inputs.model, "teacher": self.inputs.teacher}
        self._model_watches = [ModelWatch(model, role) for role, model in models.items() if model]

    def require_the_same_model(self) -> None:
        """After anything has read its files."""
        for watch in self._model_watches:
            watch.require_unchanged()

    def require_to_go_on(self) -> None:
        require_held(self.folder.path)
        if self.cancellation.is_set():
            raise RunCancelled("The run was cancelled in Prefect.")

    def require_sound_surroundings(self) -> None:
        """Raises what lies behind a fault that would otherwise be retried in vain."""
        self.require_to_go_on()
        self.require_the_same_model()
        require_room(self.folder.path)
        require_room_for_temporary_files()

    def require_gates_to_hold(self) -> None:
        if reason := reason_to_stop(self.recipe.stop_if, self.log.metrics):
            raise GateFailed(f"`stop_if` has stopped the run: {reason} To go on regardless, change that gate.")
