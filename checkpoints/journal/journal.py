"""One folder of the journal: that of the rollouts, or that of the evaluations.

While a step is under way, its groups lie in commits: files that the engines write, and that count once the flow has
added their checksums to the step's ledger. The scores go into the ledger too. Then all is compacted into one file.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from checkpoints.files import remove_folder, sync, writing_to
from checkpoints.journal.backlog import Backlog
from checkpoints.journal.entry import Entry, Stamp, StoredGroup, stored_in
from checkpoints.journal.group_files import GroupReader, compact, compaction_of, read_entry
from checkpoints.lines import JsonLines
from checkpoints.versions import require_known_format
from grpo.algorithm.rollouts import Group, GroupId, Score
from grpo.errors import Damaged

_LEDGER = "ledger.jsonl"
# Reading an entry again means reading all its tokens. This covers a replay from the usual checkpoint.
_REMEMBERED_ENTRIES = 24


class Rollouts(NamedTuple):
    groups: list[Group]
    stamp: Stamp


class Journal:
    def __init__(self, folder: Path) -> None:
        self.folder, self.backlog = folder, Backlog(folder)
        self._entries: dict[int, tuple[object, Entry]] = {}
        self.damaged_commits: list[Damaged] = []
        """Those that reading entries has passed over."""

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}.parquet"

    def commits(self, step: int) -> Path:
        """The folder of all that is needed only until the step is compacted."""
        return self.folder / f"step-{step:06d}.commits"

    def paths(self, step: int) -> list[Path]:
        """Those of the two that exist."""
        return [path for path in (self.path(step), self.commits(step)) if path.exists()]

    def steps(self) -> list[int]:
        compacted = {_step_in(file) for file in self.folder.glob(f"step-{'[0-9]' * 6}.parquet")}
        return sorted(compacted | {step for step in self.steps_with_commits() if self.has_ledger(step)})

    def steps_with_commits(self) -> list[int]:
        return sorted(map(_step_in, self.folder.glob(f"step-{'[0-9]' * 6}.commits")))

    def has_ledger(self, step: int) -> bool:
        return self._ledger(step).path.exists()

    def entry(self, step: int) -> Entry | None:
        """Raises `Damaged`. A commit that is damaged only counts as not yet generated."""
        identity = self._identity(step)
        if step in self._entries and self._entries[step][0] == identity:
            return self._entries[step][1]
        if entry := self._load(step):
            self._remember(step, entry, identity)
        return entry

    def forget(self, step: int) -> None:
        """Has the entry read from its files again, after a worker has found one of them damaged."""
        self._entries.pop(step, None)

    def read(self, step: int) -> Rollouts | None:
        """With all tokens and texts."""
        entry = self.entry(step)
        return Rollouts(self.read_groups(entry.groups), entry.stamp) if entry else None

    def read_groups(self, stored: Iterable[StoredGroup]) -> list[Group]:
        reader = GroupReader(self.folder)
        return [reader.read(location).with_scores(c.score for c in summary.completions) for summary, location in stored]

    def as_one_file(self, step: int, scratch: Path) -> Path:
        """The step's own file. While it has commits, a file in `scratch` with all that they hold so far."""
        try:
            if self.has_ledger(step) and (entry := self.entry(step)):
                compact(self.folder, str(file := scratch.absolute() / self.path(step).name), *compaction_of(entry))
                return file
        except Damaged:
            if self.has_ledger(step):  # Otherwise a run that is under way has just compacted the step.
                raise
        return self.path(step)

    def move_commit(self, step: int, groups: Sequence[StoredGroup]) -> list[StoredGroup]:
        """Into that step's folder, if its engine wrote it elsewhere."""
        source = self.folder / groups[0].location.file
        if source.parent != (folder := self.commits(step)):
            with writing_to(folder):
                folder.mkdir(exist_ok=True)
                source.rename(folder / source.name)
                sync(folder)
        file = f"{folder.name}/{source.name}"
        return [StoredGroup(summary, location._replace(file=file)) for summary, location in groups]

    def add_commit(
        self, step: int, groups: Sequence[StoredGroup], stamp: Stamp, seconds: float, stage: str = "generate"
    ) -> None:
        """Records the groups' files with one write. A step that has an entry takes only the version from `stamp`.

        A group that is there already keeps its scores. That is how a teacher's log-probabilities are added.
        """
        entry, files = self.entry(step) or Entry([], stamp), {place.file: place.sha256 for _, place in groups}
        stamp = replace(entry.stamp, version=stamp.version).having_spent(stage, seconds)
        self._ledger(step).append(
            *({"commit": file, "sha256": sha, "stamp": stamp.stored()} for file, sha in files.items())
        )
        known = {group.summary.id: group for group in entry.groups}
        scores = {
            id: [c.score for c in known[id].summary.completions] for id in known.keys() & {g.summary.id for g in groups}
        }
        known |= {group.summary.id: group for group in _scored(groups, scores)}
        self._remember(step, Entry([known[id] for id in sorted(known)], stamp))

    def add_scores(self, step: int, scores: Mapping[GroupId, list[Score]], rewards: str, seconds: float) -> None:
        """Records the scores of all unscored groups. `rewards` is the fingerprint of the reward code."""
        entry = self.entry(step)
        assert entry
        stamp = replace(entry.stamp.having_spent("score", seconds), rewards=rewards, scored=len(entry.groups))
        listed = [(id, [score.as_tuple() for score in own]) for id, own in scores.items()]
        self._ledger(step).append({"scores": listed, "stamp": stamp.stored()})
        self._remember(step, Entry(_scored(entry.groups, scores), stamp))

    def adopt(self, step: int, file: str) -> None:
        """Renames a compacted file to `step-NNNNNN.parquet`, and points the entry at it."""
        entry = self.entry(step)
        assert entry
        with writing_to(self.path(step)):
            (self.folder / file).replace(self.path(step))
            sync(self.folder)
        self._remember(step, Entry(stored_in(self.path(step).name, None, entry.summaries), entry.stamp))

    def remove_commits(self, step: int) -> None:
        """After `adopt`, once no worker reads them any more."""
        entry = self.entry(step)
        assert entry
        with writing_to(self.folder):
            remove_folder(self.commits(step))
        self._remember(step, entry)

    def _ledger(self, step: int) -> JsonLines:
        return JsonLines(self.commits(step) / _LEDGER)

    def _load(self, step: int) -> Entry | None:
        """The step's file is read last, as a run that is under way puts it in place before it removes the commits."""
        ledger, committed, stamp = self._ledger(step), [], None
        scores: dict[GroupId, list[Score]] = {}
        try:
            for line in ledger.read():
                require_known_format(line["stamp"]["format"], ledger.path)
                stamp = Stamp.of_stored(line["stamp"])
                scores |= {GroupId(*id): [Score(*score) for score in own] for id, own in line.get("scores", ())}
                try:
                    if "commit" in line:
                        committed += read_entry(self.folder, line["commit"], line["sha256"]).groups
                except Damaged as damage:
                    self.damaged_commits.append(damage)
        except (KeyError, TypeError) as error:
            raise Damaged(f"{ledger.path} is damaged: {error!r}") from None
        compacted = read_entry(self.folder, self.path(step).name) if self.path(step).exists() else None
        # A stop may have compacted the step before its teacher came to it.
        found = sorted(
            [*committed, *(compacted.groups if compacted else ())], key=lambda one: one.summary.has_teacher_scores
        )
        groups = {group.summary.id: group for group in found}
        if not groups or not (stamp := stamp or (compacted and compacted.stamp) or None):
            return None
        if not scores.keys() <= groups.keys():  # A scored commit is lost, and its round has to be scored again.
            stamp = replace(stamp, rewards=None, scored=0)
        return Entry(_scored([groups[id] for id in sorted(groups)], scores), stamp)

    def _identity(self, step: int) -> object:
        def of(path: Path) -> object:
            with suppress(FileNotFoundError):
                status = path.stat()
                return status.st_ino, status.st_size, status.st_ctime_ns
            return None

        return of(self.path(step)), of(self._ledger(step).path)

    def _remember(self, step: int, entry: Entry, identity: object = None) -> None:
        self._entries.pop(step, None)
        self._entries[step] = identity or self._identity(step), entry
        if len(self._entries) > _REMEMBERED_ENTRIES:
            del self._entries[next(iter(self._entries))]


def _scored(groups: Sequence[StoredGroup], scores: Mapping[GroupId, list[Score]]) -> list[StoredGroup]:
    return [
        StoredGroup(summary.with_scores(scores[summary.id]) if summary.id in scores else summary, location)
        for summary, location in groups
    ]


def _step_in(path: Path) -> int:
    return int(re.sub(r"\D", "", path.stem))
