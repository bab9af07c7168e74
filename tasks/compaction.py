"""Has a scorer write each finished step's commits to the one file that people read, while the run goes on."""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from checkpoints.journal.entry import Entry
from checkpoints.journal.group_files import compact, compaction_of
from checkpoints.run_log import RunLog
from gpu.scorers.worker import ScoringWorker
from gpu.workers.groups import Pending, WorkerGroup
from gpu.workers.manager import WorkerManager
from grpo.errors import Damaged, StorageFailed
from tasks.batches import Batches

# A run that is stopped has only seconds. Larger steps stay as commits, which serve a resume just as well.
_MOST_BYTES_ON_A_STOP = 10**9


@dataclass(eq=False)
class _Step:
    """One that has a folder of commits."""

    batches: Batches
    number: int
    call: Pending[None] | None = None
    written: str | None = None
    """Its compacted file, which waits until no trainer reads the step's earlier one."""
    is_compacted: bool = False


class Compactions:
    def __init__(self, manager: WorkerManager, all_batches: list[Batches], log: RunLog) -> None:
        self._manager, self._log = manager, log
        self._steps: dict[tuple[Batches, int], _Step] = {}
        for batches in all_batches:
            for step in batches.journal.steps_with_commits():
                self.expect(batches, step)

    def expect(self, batches: Batches, step: int) -> None:
        self._steps.setdefault((batches, step), _Step(batches, step))

    def begin(self) -> None:
        """For the steps that are whole. One whose scorer is lost is begun again the next time."""
        for step in self._steps.values():
            if step.call or step.written or step.is_compacted or not _is_final(step) or not (entry := _entry(step)):
                continue
            if not step.batches.journal.has_ledger(step.number):  # Nothing was added to its file.
                step.is_compacted = True
            elif scorers := self._manager.scorers:
                self._submit(step, entry, scorers[step.number % len(scorers)])

    def clean_up(self) -> None:
        """Removes the commits of the compacted steps. No worker may be reading them."""
        self._manager.poll()
        for step in list(self._steps.values()):
            self._adopt(step)
            if step.is_compacted:
                if len(step.batches.journal.paths(step.number)) == 2:  # Unless it was set aside.
                    step.batches.journal.remove_commits(step.number)
                del self._steps[step.batches, step.number]

    def finish(self) -> None:
        self.begin()
        self._manager.wait("checkpoint", "compact", lambda: [step.call for step in self._steps.values() if step.call])
        self.clean_up()

    def finish_without_workers(self, *, is_stop: bool) -> None:
        """Also writes a file for each step that is generated and not yet scored, for people to look at."""
        for step in self._steps.values():
            batches, number, journal = step.batches, step.number, step.batches.journal
            step.call = step.written = None
            size = sum(file.stat().st_size for file in journal.commits(number).glob("*.parquet"))
            if step.is_compacted or (is_stop and size > _MOST_BYTES_ON_A_STOP) or not (entry := _entry(step)):
                continue
            if journal.has_ledger(number) and (batches.is_applied(number) or not batches.has_gaps(number)):
                compact(journal.folder, file := _new_file(step), *compaction_of(entry))
                journal.adopt(number, file)
            step.is_compacted = _is_final(step)
        self.clean_up()

    def _submit(self, step: _Step, entry: Entry, scorer: WorkerGroup[ScoringWorker]) -> None:
        file, (groups, labels, stamp) = _new_file(step), compaction_of(entry)
        step.call = self._manager.submit(
            scorer,
            lambda worker, _: worker.compact(step.batches.journal.folder, file, groups, labels, stamp),
            partial(self._after_compaction, step, file),
        )

    def _after_compaction(self, step: _Step, file: str, call: Pending[None]) -> None:
        step.call = None
        if call.fault:
            self._log.note_fault(call.fault)
            return
        step.written = file
        if not step.batches.journal.path(step.number).exists():
            self._adopt(step)

    def _adopt(self, step: _Step) -> None:
        file, step.written, journal = step.written, None, step.batches.journal
        if file and (journal.folder / file).exists():  # Unless the step was set aside meanwhile.
            with suppress(StorageFailed):  # The commits stay, and the stage that next writes reports the disk.
                journal.adopt(step.number, file)
                step.is_compacted = True


def _is_final(step: _Step) -> bool:
    batches, number = step.batches, step.number
    return batches.is_applied(number) or (
        batches.are_generated_and_scored(number) and not batches.lacking_teacher_scores(number)
    )


def _entry(step: _Step) -> Entry | None:
    """None if it is damaged. A step that was trained on is returned even if the settings have changed since."""
    batches, number = step.batches, step.number
    with suppress(Damaged):
        return batches.journal.entry(number) if batches.is_applied(number) else batches.entry(number)
    return None


def _new_file(step: _Step) -> str:
    """A temporary name. Only the flow renames it, so a scorer that was given up for dead can spoil nothing."""
    return f"{step.batches.journal.commits(step.number).name}/compacted-{uuid.uuid4().hex[:8]}.partial"
