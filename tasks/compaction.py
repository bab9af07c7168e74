"""Has a scorer write each finished step's commits to the one file that people read, while the run goes on."""

import uuid
from contextlib import suppress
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


class Compactions:
    def __init__(self, manager: WorkerManager, all_batches: list[Batches], log: RunLog) -> None:
        self._manager, self._log = manager, log
        self._open = {(batches, step) for batches in all_batches for step in batches.journal.steps_with_commits()}
        """The steps that have a folder of commits."""
        self._under_way: dict[tuple[Batches, int], Pending[None]] = {}
        self._replacements: dict[tuple[Batches, int], str] = {}
        """Files that are written, and wait until no trainer reads the step's earlier file."""
        self._done: set[tuple[Batches, int]] = set()

    def expect(self, batches: Batches, step: int) -> None:
        self._open.add((batches, step))

    def begin(self) -> None:
        """For the steps that are whole. One whose scorer is lost is begun again the next time."""
        for batches, step in self._open - self._done - self._under_way.keys() - self._replacements.keys():
            if not self._is_final(batches, step) or not (entry := _entry(batches, step)):
                continue
            if not batches.journal.has_ledger(step):  # Nothing was added to its file.
                self._done.add((batches, step))
            elif scorers := self._manager.scorers:
                self._submit(batches, step, entry, scorers[step % len(scorers)])

    def clean_up(self) -> None:
        """Removes the commits of the compacted steps. No worker may be reading them."""
        self._manager.poll()
        while self._replacements:
            (batches, step), file = self._replacements.popitem()
            self._adopt(batches, step, file)
        for batches, step in self._done:
            if (
                batches.journal.path(step).exists() and batches.journal.commits(step).exists()
            ):  # Unless it was set aside.
                batches.journal.remove_commits(step)
        self._open -= self._done
        self._done = set()

    def finish(self) -> None:
        self.begin()
        self._manager.wait("checkpoint", "compact", lambda: list(self._under_way.values()))
        self.clean_up()

    def finish_without_workers(self, *, is_stop: bool) -> None:
        """Also writes a file for each step that is generated and not yet scored, for people to look at."""
        self._replacements.clear()
        for batches, step in self._open - self._done:
            journal = batches.journal
            size = sum(file.stat().st_size for file in journal.commits(step).glob("*.parquet"))
            if (entry := _entry(batches, step)) and not (is_stop and size > _MOST_BYTES_ON_A_STOP):
                if journal.has_ledger(step) and (batches.is_applied(step) or not batches.has_gaps(step)):
                    compact(journal.folder, file := _new_file(batches, step), *compaction_of(entry))
                    journal.adopt(step, file)
                if self._is_final(batches, step):
                    self._done.add((batches, step))
        self._under_way.clear()
        self.clean_up()

    def _is_final(self, batches: Batches, step: int) -> bool:
        return batches.is_applied(step) or batches.are_generated_and_scored(step)

    def _submit(self, batches: Batches, step: int, entry: Entry, scorer: WorkerGroup[ScoringWorker]) -> None:
        file, (groups, labels, stamp) = _new_file(batches, step), compaction_of(entry)
        self._under_way[batches, step] = self._manager.submit(
            scorer,
            lambda worker, _: worker.compact(batches.journal.folder, file, groups, labels, stamp),
            partial(self._after_compaction, batches, step, file),
        )

    def _after_compaction(self, batches: Batches, step: int, file: str, call: Pending[None]) -> None:
        del self._under_way[batches, step]
        if call.fault:
            self._log.note_fault(call.fault)
        elif batches.journal.path(step).exists():
            self._replacements[batches, step] = file
        else:
            self._adopt(batches, step, file)

    def _adopt(self, batches: Batches, step: int, file: str) -> None:
        if (batches.journal.folder / file).exists():  # Unless the step was set aside meanwhile.
            with suppress(StorageFailed):  # The commits stay, and the stage that next writes reports the disk.
                batches.journal.adopt(step, file)
                self._done.add((batches, step))


def _entry(batches: Batches, step: int) -> Entry | None:
    """None if it is damaged. A step that was trained on is returned even if the settings have changed since."""
    with suppress(Damaged):
        return batches.journal.entry(step) if batches.is_applied(step) else batches.entry(step)
    return None


def _new_file(batches: Batches, step: int) -> str:
    """A temporary name. Only the flow renames it, so a scorer that was given up for dead can spoil nothing."""
    return f"{batches.journal.commits(step).name}/compacted-{uuid.uuid4().hex[:8]}.partial"
