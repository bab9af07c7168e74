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
    def __init__(self, manager: WorkerManager, kinds: list[Batches], log: RunLog) -> None:
        self._manager, self._log = manager, log
        self._open = {(kind, step) for kind in kinds for step in kind.journal.steps_with_commits()}
        """The steps that have a folder of commits."""
        self._under_way: dict[tuple[Batches, int], Pending[None]] = {}
        self._done: set[tuple[Batches, int]] = set()

    def expect(self, kind: Batches, step: int) -> None:
        self._open.add((kind, step))

    def begin(self) -> None:
        """For the steps that are whole. One whose scorer is lost is begun again the next time."""
        for kind, step in self._open - self._done - self._under_way.keys():
            if not self._is_final(kind, step) or not (entry := _entry(kind, step)):
                continue
            if not kind.journal.has_ledger(step):  # Nothing was added to its file.
                self._done.add((kind, step))
            elif scorers := self._manager.scorers:
                self._submit(kind, step, entry, scorers[step % len(scorers)])

    def clean_up(self) -> None:
        """Removes the commits of the compacted steps. No worker may be reading them."""
        self._manager.attend()
        for kind, step in self._done:
            if kind.journal.path(step).exists() and kind.journal.commits(step).exists():  # Unless it was set aside.
                kind.journal.remove_commits(step)
        self._open -= self._done
        self._done = set()

    def finish(self) -> None:
        self.begin()
        self._manager.wait("checkpoint", "compact", lambda: list(self._under_way.values()))
        self.clean_up()

    def finish_without_workers(self, *, is_stop: bool) -> None:
        """Also writes a file for each step that is generated and not yet scored, for people to look at."""
        for kind, step in self._open - self._done:
            journal = kind.journal
            size = sum(file.stat().st_size for file in journal.commits(step).glob("*.parquet"))
            if (entry := _entry(kind, step)) and not (is_stop and size > _MOST_BYTES_ON_A_STOP):
                if journal.has_ledger(step) and (kind.is_applied(step) or not kind.has_gaps(step)):
                    compact(journal.folder, file := _new_file(kind, step), *compaction_of(entry))
                    journal.adopt(step, file)
                if self._is_final(kind, step):
                    self._done.add((kind, step))
        self._under_way.clear()
        self.clean_up()

    def _is_final(self, kind: Batches, step: int) -> bool:
        return kind.is_applied(step) or kind.are_whole(step)

    def _submit(self, kind: Batches, step: int, entry: Entry, scorer: WorkerGroup[ScoringWorker]) -> None:
        file, (groups, labels, stamp) = _new_file(kind, step), compaction_of(entry)
        self._under_way[kind, step] = self._manager.submit(
            scorer,
            lambda worker, _: worker.compact(kind.journal.folder, file, groups, labels, stamp),
            partial(self._adopt, kind, step, file),
        )

    def _adopt(self, kind: Batches, step: int, file: str, call: Pending[None]) -> None:
        del self._under_way[kind, step]
        if call.fault:
            self._log.note_fault(call.fault)
        elif (kind.journal.folder / file).exists():  # Unless the step was set aside meanwhile.
            with suppress(StorageFailed):  # The commits stay, and the stage that next writes reports the disk.
                kind.journal.adopt(step, file)
                self._done.add((kind, step))


def _entry(kind: Batches, step: int) -> Entry | None:
    """One that was used under earlier settings is still worth its file."""
    with suppress(Damaged):
        return kind.journal.entry(step) if kind.is_applied(step) else kind.entry(step)
    return None


def _new_file(kind: Batches, step: int) -> str:
    """Among the commits, so that a scorer which was given up for dead cannot replace the step's file."""
    return f"{kind.journal.commits(step).name}/compacted-{uuid.uuid4().hex[:8]}.partial"
