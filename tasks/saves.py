"""The checkpoint under way. Each rank writes its share while training goes on, and the first then joins them."""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from checkpoints.drafts import draft_manifest
from checkpoints.files import scratch_beside
from checkpoints.history import changed_settings, evaluations_of
from checkpoints.journal.entry import Location
from checkpoints.journal.size_limit import prune
from checkpoints.retention import steps_to_keep
from checkpoints.run_folder import evaluation_rewards
from checkpoints.store import Manifest
from gpu.refit.coordination import ModelWorkerGroup
from gpu.workers.manager import WorkerManager
from grpo.planning.memory import GB
from tasks.run import Run

_SAMPLES = 4


@dataclass
class _Save:
    draft: Manifest
    scratch: Path
    writers: ModelWorkerGroup
    is_joining: bool = False
    seconds: float = 0.0
    """What the workers have spent on it."""


class Saves:
    def __init__(self, run: Run, manager: WorkerManager) -> None:
        self._run, self._manager = run, manager
        self._save: _Save | None = None
        self.slowest: float | None = None
        """Seconds, of those so far."""

    @property
    def is_under_way(self) -> bool:
        return self._save is not None

    def covers(self, step: int) -> bool:
        self.clear_lost()
        return step in self._run.folder.checkpoints.steps() or bool(self._save and self._save.draft.step == step)

    def begin(self, trainers: ModelWorkerGroup, step: int) -> None:
        self.commit(wait=True)
        run, manager, began = self._run, self._manager, time.monotonic()
        scratch, journal, samples = (
            scratch_beside(run.folder.checkpoints.path(step)),
            run.folder.rollouts.folder,
            self._samples(step),
        )
        witness = manager.call("checkpoint", trainers, lambda own, rank: own.witness(journal, [] if rank else samples))[
            -1
        ]
        history = {"evaluation_series": run.log.record.evaluation_series, "changed": changed_settings(run.folder)}
        draft = draft_manifest(run.inputs, run.survey, step)
        self._save = save = _Save(
            draft.model_copy(update={"witness": witness} | history | self._results(step)), scratch, trainers
        )
        manager.call("checkpoint", trainers, lambda trainer, _: trainer.begin_save(scratch, step))
        save.seconds = time.monotonic() - began

    def commit(self, *, wait: bool) -> None:
        """Commits the save under way if it is written, and raises if it has failed."""
        self.clear_lost()
        if (save := self._save) is None:
            return
        manager, run = self._manager, self._run
        if not save.is_joining:
            found = manager.call("checkpoint", save.writers, lambda trainer, _: trainer.finished_save(wait))
            if len(shares := [share for share in found if share]) < len(found):
                return
            files = {name: record for written, _ in shares for name, record in written.items()}
            draft = save.draft.model_copy(update={"files": files})
            manager.call_first("checkpoint", save.writers, lambda first: first.begin_joining(save.scratch, draft))
            save.is_joining, save.seconds = True, save.seconds + max(seconds for _, seconds in shares)
        waits = wait or not run.recipe.checkpoint.consolidated  # Without a model to write, joining is quick.
        if joined := manager.call_first("checkpoint", save.writers, lambda first: first.finished_joining(waits)):
            (manifest, seconds), began = joined, time.monotonic()
            run.folder.checkpoints.commit(save.scratch, manifest.model_copy(update=self._results(manifest.step)))
            prune_checkpoints(run)
            self.slowest = max(self.slowest or 0, save.seconds + seconds + time.monotonic() - began)
            self._save = None

    def clear_lost(self) -> None:
        """What lost trainers had begun is cleared away, and their replay saves again."""
        if self._save and not self._manager.has(self._save.writers):
            shutil.rmtree(self._save.scratch, ignore_errors=True)
            self._save = None

    def _samples(self, step: int) -> list[Location]:
        """A few of the latest rollouts, on which a publication is later compared with the trainer."""
        latest = next(filter(self._run.schedule.trains_at, range(step, 0, -1)), 0)
        entry = self._run.folder.rollouts.entry(latest)
        return [group.location for group in entry.groups[:_SAMPLES]] if entry else []

    def _results(self, step: int) -> dict[str, Any]:
        lines = [line for line in self._run.log.metrics if line["step"] <= step]
        history = evaluations_of(self._run.folder, lines)
        return {"metrics": self._run.log.metrics_of(step), "evaluations": evaluation_rewards(lines), "history": history}


def prune_checkpoints(run: Run) -> None:
    """Deletes the checkpoints that are not to be kept, and then trims the journal to its size limit."""
    store, evaluations = run.folder.checkpoints, evaluations_of(run.folder, run.log.metrics)
    store.keep_only(steps_to_keep(store.steps(), run.recipe.checkpoint, evaluations, run.log.record.milestones))
    if limit := run.recipe.journal.max_gigabytes:
        prune([run.folder.rollouts, run.folder.evaluations], store.steps(), limit * GB)
