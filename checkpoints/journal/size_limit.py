"""Keeps the journal within `journal.max_gigabytes`."""

from collections.abc import Collection, Sequence

from checkpoints.files import writing_to
from checkpoints.journal.journal import Journal


def prune(journals: Sequence[Journal], checkpoints: Collection[int], most_bytes: float) -> None:
    """Deletes the oldest steps. Those after the last checkpoint but one stay, as the last may turn out damaged."""
    last_unneeded = min(sorted(checkpoints)[-2:], default=-1)
    files = sorted(
        (step, journal.path(step), len(journal.paths(step))) for journal in journals for step in journal.steps()
    )
    sizes = {file: file.stat().st_size for _, file, _ in files if file.exists()}
    size = sum(sizes.values())
    for step, file, parts in files:
        if size <= most_bytes or step > last_unneeded:
            return
        if file in sizes and parts == 1:  # Otherwise its compaction is not over.
            with writing_to(file.parent):
                file.unlink()
            size -= sizes[file]
