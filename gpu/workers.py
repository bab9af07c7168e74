"""The stages' view of the workers. Each method first brings them to the version that it needs.

Usually they are there already. After a death it means: start new processes, load the last checkpoint, train again on
the journal's steps since, refit. That is the only recovery there is, and it also serves resume and Retry.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from checkpoints.files import scratch_beside
from checkpoints.run import Run
from gpu.crew import Crew, Process
from gpu.refit.relay import relay_refit
from gpu.scorers.scorer import Scored, ToScore
from grpo.batch import training_batch
from grpo.errors import Damaged, UnsoundStep
from grpo.rewards.arguments import Occasion
from grpo.rollouts import Assignment, Group, Sampling


@dataclass(frozen=True)
class _Save:
    step: int
    scratch: Path
    writer: Process


class Workers:
    def __init__(self, run: Run) -> None:
        self._run, self._crew = run, Crew(run)
        self._save: _Save | None = None

    def start(self) -> None:
        crew, run = self._crew, self._run
        crew.fill()
        trainer, generator = crew.processes[crew.trainer], crew.processes[crew.generator]
        if trainer.version is None:
            saved = run.last_checkpoint()
            crew.call(
                "start", crew.trainer, "start_trainer", run.folder.checkpoints.path(saved) if saved else None, saved
            )
            trainer.version = saved
        if not generator.is_generating:
            crew.call("start", crew.generator, "start_generator")
            generator.is_generating = True
            if generator is not trainer:
                generator.version = 0

    def generate(self, version: int, assignments: Sequence[Assignment], sampling: Sampling) -> list[Group]:
        self.refit(version)
        groups: list[Group] = self._crew.call(
            "generate", self._crew.generator, "generate", version, assignments, sampling
        )
        return groups

    def score(self, groups: Sequence[ToScore], occasion: Occasion) -> Scored:
        self._crew.fill()
        scored: Scored = self._crew.call(
            "score", self._crew.scorer, "score", groups, occasion, self._run.folder.score_log
        )
        return scored

    def train(self, step: int) -> dict[str, float]:
        self._bring_trainer_to(step - 1)
        return self._apply(step)

    def refit(self, version: int) -> None:
        self.start()
        crew = self._crew
        if crew.processes[crew.generator].version != version:
            self._bring_trainer_to(version)
        generator = crew.processes[crew.generator]
        if generator.version == version:
            return
        generator.version = None
        try:
            relay_refit(partial(crew.call, "refit", crew.trainer), partial(crew.call, "refit", crew.generator), version)
        except Exception:
            # It may be half awake, and holds on to the memory of a trainer that is gone.
            crew.drop(crew.generator)
            raise
        generator.version = version

    def begin_save(self, step: int) -> None:
        """Returns once the state is in host memory. `commit_save` makes it a checkpoint."""
        if not self._is_saved_or_saving(step):
            self._bring_trainer_to(step)
        if self._is_saved_or_saving(step):  # Perhaps only now, by the replay.
            return
        self.commit_save(wait=True)
        crew, scratch = self._crew, scratch_beside(self._run.folder.checkpoints.path(step))
        self._save = _Save(step, scratch, crew.processes[crew.trainer])
        crew.call("checkpoint", crew.trainer, "begin_save", scratch, self._run.draft_manifest(step))

    def commit_save(self, *, wait: bool) -> None:
        """Commits the save under way if it is written, and raises if it has failed."""
        if self._saving() is None:
            return
        assert self._save
        if manifest := self._crew.call("checkpoint", self._crew.trainer, "finished_save", wait):
            self._run.commit_checkpoint(self._save.scratch, manifest)
            self._save = None

    def release(self) -> None:
        self._crew.release()
        self._saving()

    def _is_saved_or_saving(self, step: int) -> bool:
        return step in self._run.folder.checkpoints.steps() or self._saving() == step

    def _saving(self) -> int | None:
        """The step that is being saved. What a lost trainer had begun is cleared away, and its replay saves again."""
        if self._save and self._save.writer is not self._crew.processes.get(self._crew.trainer):
            shutil.rmtree(self._save.scratch, ignore_errors=True)
            self._save = None
        return self._save.step if self._save else None

    def _bring_trainer_to(self, version: int) -> None:
        crew = self._crew
        if crew.trainer in crew.processes and (crew.processes[crew.trainer].version or 0) > version:
            crew.drop(crew.trainer)
        self.start()
        held = crew.processes[crew.trainer].version
        assert held is not None
        for step in range(held + 1, version + 1):
            self._apply(step)
            if self._run.checkpoints_at(step):
                self.begin_save(step)

    def _apply(self, step: int) -> dict[str, float]:
        crew, run = self._crew, self._run
        entry = run.rollouts(step) if run.trains_at(step) else None
        if run.trains_at(step) and entry is None:
            run.rewind(step - 1, f"Step {step} cannot be trained again as it was.")
            raise Damaged(f"The journal has lost step {step}. Start the run again, and it goes on from there.")
        generator = crew.processes[crew.generator]
        if crew.generator != crew.trainer and generator.version is not None:
            generator.version = None
            crew.call("refit", crew.generator, "sleep")
        batch = training_batch(entry.groups, run.recipe) if entry else []
        try:
            metrics: dict[str, float] = crew.call("train", crew.trainer, "train", step, batch)
        except UnsoundStep as fault:
            run.rewind(step - 1, fault)
            raise
        crew.processes[crew.trainer].version = step
        return metrics
