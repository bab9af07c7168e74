"""An open run: what is left to do, and the books that the stages keep. Its folder is its only memory."""

import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from checkpoints.inputs import Inputs, Survey
from checkpoints.journal import Entry, Journal
from checkpoints.lines import Line
from checkpoints.run_folder import RunFolder, RunRecord, WorkerRecord, evaluation_rewards
from checkpoints.store import Manifest, steps_to_keep
from checkpoints.versions import library_versions
from grpo.errors import Damaged
from grpo.plan import Plan
from grpo.rollouts import Assignment, GroupId
from grpo.seeding import problem_position, sampling_seed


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
        first = self.metrics[-1]["step"] + 1 if self.metrics else 0 if self.inputs.eval else 1
        lacks_evaluation = self.evaluates_at(last) and "eval/reward" not in self.metrics_of(last)
        if self.record.state != "completed" and (lacks_evaluation or last not in self.folder.checkpoints.steps()):
            first = min(first, last)
        return range(first, last + 1)

    def trains_at(self, step: int) -> bool:
        return step > 0 and step not in self.recipe.skip_steps

    def needs_rollouts(self, step: int) -> bool:
        return self.trains_at(step) and step > self.record.step and not self.is_scored(self.rollouts(step))

    def checkpoints_at(self, step: int) -> bool:
        return step > 0 and (step % self.recipe.checkpoint.every == 0 or step == self.recipe.steps)

    def evaluates_at(self, step: int) -> bool:
        return self.inputs.eval is not None and (step % self.recipe.evaluate.every == 0 or step == self.recipe.steps)

    def assignments(self, step: int) -> list[Assignment]:
        seed, prompts, usable = self.recipe.seed, self.recipe.rollout.prompts, self._usable_for_training
        ids = [GroupId(step, 0, slot) for slot in range(prompts)]
        indices = [int(usable[problem_position(seed, group, prompts, len(usable))]) for group in ids]
        problems = self.inputs.train.problems
        return [Assignment(g, at, problems[at], sampling_seed(seed, g)) for g, at in zip(ids, indices, strict=True)]

    def evaluation_assignments(self, step: int) -> list[Assignment]:
        assert self.inputs.eval
        skipped = set(self.survey.too_long["eval"])
        problems = enumerate(self.inputs.eval.problems)
        return [Assignment(GroupId(step, 0, at), at, problem, 0) for at, problem in problems if at not in skipped]

    @cached_property
    def _usable_for_training(self) -> np.ndarray:
        return np.delete(np.arange(len(self.inputs.train.problems)), self.survey.too_long["train"])

    def rollouts(self, step: int) -> Entry | None:
        return self._entry(self.folder.rollouts, step)

    def evaluation(self, step: int) -> Entry | None:
        return self._entry(self.folder.evaluations, step)

    def is_scored(self, entry: Entry | None) -> bool:
        return entry is not None and entry.stamp.rewards == self.inputs.rewards.fingerprint

    def _entry(self, journal: Journal, step: int) -> Entry | None:
        """Sets aside an entry that is damaged or comes from other settings."""
        try:
            entry = journal.read(step)
        except Damaged as damage:
            self.folder.set_aside(journal.path(step), damage)
            return None
        if entry and entry.stamp.settings != self.plan.fingerprint:
            self.folder.set_aside(journal.path(step), "Sampling or training settings have changed.")
            return None
        return entry

    def update(self, **fields: Any) -> None:
        record = self.record.model_copy(update=fields)
        self.folder.write_record(record)
        self.record = record

    def measure(self, metrics: Line) -> None:
        """Adds to the line of the step under way."""
        self._measured |= metrics

    def start_clock(self) -> None:
        self._step_began = time.monotonic()

    def finish_step(self, step: int) -> None:
        line = self.metrics_of(step)
        if not self.metrics or self.metrics[-1]["step"] < step:
            if step:
                elapsed = time.monotonic() - self._step_began - line.get("time/evaluate", 0)
                # After a resume, some of the stages ran in the process before.
                stages = sum(line.get(f"time/{stage}", 0) for stage in ("generate", "score", "train", "refit"))
                line["time/step"] = max(elapsed, stages)
            self.folder.metrics.append(line)
            self.metrics.append(line)
        elif self._measured.keys() - line.keys():  # `steps` was lowered to it, and the last step is evaluated.
            self.metrics[-1] = line | {key: value for key, value in self._measured.items() if key not in line}
            self.folder.metrics.replace(self.metrics)
        self._measured = {}
        self.start_clock()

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
            self.folder.checkpoints.keep_only(set())

    def last_checkpoint(self) -> int:
        """The step of the newest whole checkpoint, or 0."""
        return self.folder.checkpoints.whole(max, self.folder.set_aside) or 0

    def draft_manifest(self, step: int) -> Manifest:
        return Manifest(
            step=step, versions=library_versions(), model=self.inputs.model, recipe=self.recipe, **self._results(step)
        )

    def commit_checkpoint(self, scratch: Path, manifest: Manifest) -> None:
        self.folder.checkpoints.commit(scratch, manifest.model_copy(update=self._results(manifest.step)))
        self.prune_checkpoints()

    def prune_checkpoints(self) -> None:
        store = self.folder.checkpoints
        store.keep_only(steps_to_keep(store.steps(), self.recipe.checkpoint, evaluation_rewards(self.metrics)))

    def _results(self, step: int) -> dict[str, Any]:
        evaluations = {at: reward for at, reward in evaluation_rewards(self.metrics).items() if at <= step}
        return {"metrics": self.metrics_of(step), "evaluations": evaluations}
