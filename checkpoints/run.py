"""An open run: what is left to do, and the books that the stages keep. Its folder is its only memory."""

import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from checkpoints.history import changed_settings, evaluations_of
from checkpoints.inputs import Inputs, Survey
from checkpoints.journal import Entry, Journal, Stamp
from checkpoints.lines import Line
from checkpoints.retention import steps_to_keep
from checkpoints.run_folder import RunFolder, RunRecord, WorkerRecord, evaluation_rewards
from checkpoints.store import Manifest
from checkpoints.versions import library_versions
from grpo.algorithm.batch import wants_another_round
from grpo.algorithm.evaluations import conditions
from grpo.algorithm.rollouts import Assignment, Group, GroupId
from grpo.algorithm.seeding import ProblemOrder, evaluation_seed, sampling_seed
from grpo.config.gates import reason_to_stop
from grpo.config.redaction import scrubbed
from grpo.errors import Damaged, GateFailed
from grpo.planning.plan import Plan
from grpo.planning.run_clock import RunClock


class Run:
    """A plain class, because Prefect walks through every field of a dataclass each time a task gets one."""

    def __init__(
        self, inputs: Inputs, folder: RunFolder, earlier: RunRecord | None, survey: Callable[[], Survey]
    ) -> None:
        self.inputs, self.recipe, self.folder = inputs, inputs.recipe, folder
        self.record = earlier or RunRecord(model=inputs.model, fingerprints=inputs.fingerprints, recipe=inputs.recipe)
        self.metrics = folder.metrics.read()
        self.stage = "open"
        self.step: int | None = None
        self.first_failed_worker: WorkerRecord | None = None
        """In the stage under way. Those that fail after it often do so only because it did."""
        self.on_warning: Callable[[str], object] = print
        self.clock = RunClock(self.recipe.recovery.timeouts.run)
        self._survey = survey
        self._measured: Line = {}
        self._step_began = time.monotonic()

    @cached_property
    def survey(self) -> Survey:
        """Made on demand, so that a run with only its publication left needs no GPU."""
        return self._survey()

    @property
    def plan(self) -> Plan:
        return self.survey.plan

    def remaining_steps(self) -> range:
        """Step 0 is the first evaluation. The last step is not over until its checkpoint is committed."""
        last = self.recipe.steps
        first = self.metrics[-1]["step"] + 1 if self.metrics else 0 if self.recipe.data.has_eval else 1
        lacks_evaluation = self.evaluates_at(last) and "eval/reward" not in self.metrics_of(last)
        if self.record.state != "completed" and (lacks_evaluation or last not in self.folder.checkpoints.steps()):
            first = min(first, last)
        return range(first, last + 1)

    def trains_at(self, step: int) -> bool:
        return step > 0 and step not in self.recipe.skip_steps

    def needs_rollouts(self, step: int) -> bool:
        if not self.trains_at(step) or step <= self.record.step:
            return False
        entry = self.rollouts(step)
        return entry is None or bool(self.unscored(entry)) or wants_another_round(entry.groups, self.recipe)

    def needs_rollouts_ahead(self, step: int) -> bool:
        """With staleness, the next step is sampled before this one is applied, and no checkpoint may pass it by."""
        following = step + 1
        is_due = self.recipe.rollout.staleness and 0 < step < self.recipe.steps and self.trains_at(following)
        return bool(is_due) and not self.folder.rollouts.path(following).exists()

    def sampling_version(self, step: int) -> int:
        """No older than the last checkpoint, which matters when a run was extended, branched or changed there."""
        saved = [at for at in self.folder.checkpoints.steps() if at < step]
        return max(step - 1 - self.recipe.rollout.staleness, 0, *saved)

    def checkpoints_at(self, step: int) -> bool:
        return step > 0 and (step % self.recipe.checkpoint.every == 0 or step == self.recipe.steps)

    def evaluates_at(self, step: int) -> bool:
        return self.recipe.data.has_eval and (step % self.recipe.evaluate.every == 0 or step == self.recipe.steps)

    def assignments(self, step: int, round: int) -> list[Assignment]:
        ids = [GroupId(step, round, slot) for slot in range(self.recipe.rollout.prompts)]
        return [
            Assignment(group, at, self.inputs.data.train[at], sampling_seed(self.recipe.seed, group))
            for group, at in zip(ids, map(self._order.problem_index, ids), strict=True)
        ]

    def evaluation_assignments(self, step: int) -> list[Assignment]:
        assert self.inputs.data.eval
        skipped = set(self.survey.examined["eval"].too_long)
        return [
            Assignment(GroupId(step, 0, at), at, problem, evaluation_seed(self.recipe.seed, at))
            for at, problem in enumerate(self.inputs.data.eval)
            if at not in skipped
        ]

    @cached_property
    def _order(self) -> ProblemOrder:
        skipped = self.survey.examined["train"].too_long
        return ProblemOrder(self.recipe.seed, self.recipe.rollout.prompts, len(self.inputs.data.train), skipped)

    def rollouts(self, step: int) -> Entry | None:
        return self._entry(self.folder.rollouts, step, self.plan.fingerprint, is_applied=step <= self.record.step)

    def evaluation(self, step: int) -> Entry | None:
        return self._entry(self.folder.evaluations, step, self.plan.evaluation_fingerprint)

    @property
    def evaluation_series(self) -> int:
        return self.record.evaluation_series.index(conditions(self.recipe, self.inputs.fingerprints))

    def stamp(self, version: int, settings: str) -> Stamp:
        return Stamp(version, settings, world=self.inputs.environment_code.fingerprint)

    def unscored(self, entry: Entry) -> list[Group]:
        return entry.groups[entry.stamp.scored if entry.stamp.rewards == self.inputs.rewards.fingerprint else 0 :]

    def _entry(self, journal: Journal, step: int, settings: str, *, is_applied: bool = False) -> Entry | None:
        """Sets aside an entry that is damaged or comes from other settings."""
        try:
            entry = journal.read(step)
        except Damaged as damage:
            self.folder.set_aside(journal.path(step), damage)
            return None
        if entry and entry.stamp.settings != settings:
            self.folder.set_aside(journal.path(step), "Sampling or training settings have changed.")
            return None
        if entry and not is_applied and entry.stamp.world != self.inputs.environment_code.fingerprint:
            self.folder.set_aside(journal.path(step), "The tools or the environment have changed.")
            return None
        return entry

    def update(self, **fields: Any) -> None:
        record = self.record.model_copy(update=fields)
        self.folder.write_record(record)
        self.record = record

    def warn(self, message: str) -> None:
        """It shows in the Prefect UI, the terminal, `grpoflow status` and the report."""
        message = scrubbed(message, self.recipe.secrets)
        self.folder.note("warning", message, step=self.step)
        self.on_warning(message)

    def measure(self, metrics: Line) -> None:
        """Adds to the line of the step under way."""
        self._measured |= metrics

    def add_seconds(self, stage: str, seconds: float) -> None:
        """To those that `train` has booked for the stage."""
        self.measure({f"time/{stage}": self.record.step_metrics.get(f"time/{stage}", 0) + seconds})

    def start_clock(self) -> None:
        self._step_began = time.monotonic()

    def finish_step(self, step: int) -> bool:
        """Returns whether the step's line is new."""
        line, is_new = self.metrics_of(step), not self.metrics or self.metrics[-1]["step"] < step
        if is_new:
            if step:
                elapsed = time.monotonic() - self._step_began - line.get("time/evaluate", 0)
                # After a resume, some of the stages ran in the process before.
                in_turn = ("score", "train", "refit", *([] if self.recipe.rollout.staleness else ["generate"]))
                stages = sum(line.get(f"time/{stage}", 0) for stage in in_turn)
                line["time/step"] = max(elapsed, stages)
                line["time/tokens_per_second"] = line.get("tokens", 0) / line["time/step"]
            self.folder.metrics.append(line)
            self.metrics.append(line)
        elif self._measured.keys() - line.keys():  # `steps` was lowered to it, and the last step is evaluated.
            self.metrics[-1] = line | {key: value for key, value in self._measured.items() if key not in line}
            self.folder.metrics.replace(self.metrics)
        self._measured = {}
        self.start_clock()
        return is_new

    def require_gates_to_hold(self) -> None:
        if reason := reason_to_stop(self.recipe.stop_if, self.metrics):
            raise GateFailed(f"`stop_if` has stopped the run: {reason} To go on regardless, change that gate.")

    def metrics_of(self, step: int) -> Line:
        finished = next((line for line in reversed(self.metrics) if line["step"] == step), None)
        return finished or {"step": step} | self.record.step_metrics | self._measured

    def rewind(self, step: int, reason: object) -> None:
        """Forgets the steps after `step`, and sets their rollouts aside."""
        if step < self.record.step:
            self.folder.note("rewound", f"{reason} The run goes back from step {self.record.step} to step {step}.")
            self.update(step=step, step_metrics={})
        self.tidy(step, reason)

    def tidy(self, last_rollouts: int, reason: object) -> None:
        """Brings the other files in line with run.json, which `rewind` changes first."""
        applied = self.record.step
        if self.metrics and self.metrics[-1]["step"] > applied:
            self.metrics = [line for line in self.metrics if line["step"] <= applied]
            self.folder.metrics.replace(self.metrics)
        for journal, last in ((self.folder.rollouts, last_rollouts), (self.folder.evaluations, applied)):
            for step in journal.steps():
                if step > last:
                    self.folder.set_aside(journal.path(step), reason)

    def complete(self) -> None:
        self.update(state="completed", workers=[])
        if self.recipe.checkpoint.drop_after_publish:
            self.folder.checkpoints.keep_only(set(self.record.milestones))

    def last_checkpoint(self) -> int:
        """The step of the newest whole checkpoint, or 0."""
        return self.folder.checkpoints.whole(max, self.folder.set_aside) or 0

    def draft_manifest(self, step: int) -> Manifest:
        return Manifest(
            step=step,
            versions=library_versions(),
            model=self.inputs.model,
            recipe=self.recipe,
            fingerprints=self.inputs.fingerprints,
            evaluation_series=self.record.evaluation_series,
            changed=changed_settings(self.folder),
            system_prompt=self.inputs.shared_system_prompt,
            uses_chat_template=self.survey.uses_chat_template,
            stop_ids=list(self.survey.stop_tokens),
            dtype=self.plan.dtype,
            **self._results(step),
        )

    def commit_checkpoint(self, scratch: Path, manifest: Manifest) -> None:
        self.folder.checkpoints.commit(scratch, manifest.model_copy(update=self._results(manifest.step)))
        self.prune_checkpoints()

    def prune_checkpoints(self) -> None:
        store, evaluations = self.folder.checkpoints, evaluations_of(self.folder, self.metrics)
        store.keep_only(steps_to_keep(store.steps(), self.recipe.checkpoint, evaluations, self.record.milestones))

    def _results(self, step: int) -> dict[str, Any]:
        lines = [line for line in self.metrics if line["step"] <= step]
        history = evaluations_of(self.folder, lines)
        return {"metrics": self.metrics_of(step), "evaluations": evaluation_rewards(lines), "history": history}
