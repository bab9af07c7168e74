"""The checkpoint under way. Each rank writes its share while training goes on, and the first then joins them."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from checkpoints.drafts import draft_manifest
from checkpoints.files import FileRecord, scratch_beside
from checkpoints.history import changed_settings, evaluations_of
from checkpoints.journal.entry import Location
from checkpoints.journal.size_limit import prune
from checkpoints.lines import JsonLines
from checkpoints.retention import steps_to_keep
from checkpoints.run_folder import evaluation_rewards
from checkpoints.store import METRICS, Manifest, read_manifest
from checkpoints.versions import FORMAT
from gpu.refit.coordination import ModelWorkerGroup
from gpu.workers.groups import Pending
from gpu.workers.manager import WorkerManager
from grpo.clock import awake
from grpo.errors import Damaged, PermanentError
from grpo.planning.memory import GB
from tasks.run import Run

_SAMPLES = 4


@dataclass
class _Save:
    draft: Manifest
    scratch: Path
    writers: ModelWorkerGroup
    began: float
    call: Pending[Any] | None = None
    """None once it is committed, or has failed."""
    fault: Exception | None = None


class Saves:
    def __init__(self, run: Run, manager: WorkerManager) -> None:
        self._run, self._manager = run, manager
        self._save: _Save | None = None
        self.slowest: float | None = None
        """Seconds, of the saves so far."""

    @property
    def is_under_way(self) -> bool:
        return bool(self._save and self._save.call and self._manager.has(self._save.writers))

    def covers(self, step: int) -> bool:
        is_being_saved = self._save and self.is_under_way and self._save.draft.step == step
        return bool(is_being_saved) or step in self._run.folder.checkpoints.steps()

    def begin(self, trainers: ModelWorkerGroup, step: int) -> None:
        """The checkpoint is committed as soon as it is written, from within whichever wait is then under way."""
        self.finish(wait=self.is_under_way)
        run, manager, began = self._run, self._manager, awake()
        scratch = scratch_beside(run.folder.checkpoints.path(step))
        journal, samples = run.folder.rollouts.folder, self._samples(step)
        found = manager.call("checkpoint", trainers, lambda own, rank: own.witness(journal, [] if rank else samples))
        history = {"evaluation_series": run.log.record.evaluation_series, "changed": changed_settings(run.folder)}
        draft = draft_manifest(run.inputs, run.survey, step)
        draft = draft.model_copy(
            update={"witness": found[-1], "out_of_turn": sorted(run.rollouts.out_of_turn(step))}
            | history
            | self._results(step)
        )
        try:
            JsonLines(scratch / METRICS).replace([line for line in run.log.metrics if line["step"] < step])
            manager.call("checkpoint", trainers, lambda trainer, _: trainer.begin_save(scratch, step))
        except Exception:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        self._save = save = _Save(draft, scratch, trainers, began)
        save.call = manager.submit(
            trainers, lambda own, _: own.finished_save(), partial(self._join, save), lane="saving"
        )
        manager.poll()

    def finish(self, *, wait: bool) -> None:
        """Raises if the save has failed, unless that can pass and nobody waits for it: a replay then saves again."""
        if (save := self._save) is None:
            return
        self._manager.wait("checkpoint", "save", lambda: [save.call] if wait and save.call else [])
        if save.call is None:
            self._save = None
            if save.fault and (wait or isinstance(save.fault, PermanentError)):
                raise save.fault
            prune_checkpoints(self._run)

    def add_results(self, step: int) -> None:
        """To a checkpoint that was committed before its step's evaluation and timings were known."""
        store = self._run.folder.checkpoints
        with suppress(Damaged):  # It has none, or the next to use it will find out.
            if (manifest := read_manifest(store.path(step))).format == FORMAT:
                store.amend(manifest.model_copy(update=self._results(step)))
                prune_checkpoints(self._run)

    def abandon(self) -> None:
        """Once the workers are released."""
        if self._save:
            shutil.rmtree(self._save.scratch, ignore_errors=True)
        self._save = None

    def _join(self, save: _Save, written: Pending[dict[str, FileRecord]]) -> None:
        if written.fault:
            self._fail(save, written.fault)
            return
        files = {name: record for share in written.results for name, record in share.items()}
        draft, then = save.draft.model_copy(update={"files": files}), partial(self._commit, save)
        save.call = self._manager.submit_first(
            save.writers, lambda first: first.join_save(save.scratch, draft), then, lane="saving"
        )

    def _commit(self, save: _Save, joined: Pending[Manifest]) -> None:
        if joined.fault:
            self._fail(save, joined.fault)
            return
        try:
            self._run.require_the_same_model()  # Its config and tokenizer have just been copied.
            manifest = joined.results[0].model_copy(update=self._results(save.draft.step))
            self._run.folder.checkpoints.commit(save.scratch, manifest)
        except Exception as fault:  # It belongs to the save, and not to the stage whose wait is under way.
            self._fail(save, fault)
        else:
            save.call, self.slowest = None, max(self.slowest or 0, awake() - save.began)

    def _fail(self, save: _Save, fault: Exception) -> None:
        save.call, save.fault = None, fault
        shutil.rmtree(save.scratch, ignore_errors=True)
        if not isinstance(fault, PermanentError):
            self._run.log.note_fault(fault)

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
    milestones, metric = run.log.record.milestones, run.recipe.publish.metric
    store.keep_only(steps_to_keep(store.steps(), run.recipe.checkpoint, evaluations, milestones, metric))
    if limit := run.recipe.journal.max_gigabytes:
        prune([run.folder.rollouts, run.folder.evaluations], store.steps(), limit * GB)
