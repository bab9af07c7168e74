"""How much a run folder holds, and what of that it can do without."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from checkpoints.files import verify_files
from checkpoints.history import evaluations_of
from checkpoints.publishing.receipt import read_receipt
from checkpoints.retention import best_steps
from checkpoints.run_folder import RunFolder
from grpo.errors import Damaged


class Dispensable(NamedTuple):
    path: Path
    loss: str
    """What goes with it."""


def size_of(folder: Path, *, only_own: bool = False) -> int:
    """With `only_own`, without the files that have a hard link elsewhere, which deleting would not free."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # The run may be under way.
                status = Path(parent, name).lstat()
                total += 0 if only_own and status.st_nlink > 1 else status.st_size
    return total


def dispensable(run: RunFolder, *, keeps_last: bool) -> Iterator[Dispensable]:
    """Never the model, the journal, the metrics, a checkpoint of `keep_every`, or what the run needs to go on."""
    record, store = run.require_record(), run.checkpoints
    if run.aside.is_dir():
        yield Dispensable(run.aside, "files that the run found damaged or out of date")
    if run.viewer.is_dir():
        yield Dispensable(run.viewer, "the viewer, which `grpoflow view` writes again")
    recipe, steps = record.recipe, store.steps()
    is_done = record.state == "completed" and recipe.publish.enabled and not keeps_last
    published = _published_step(run) if is_done else None
    if (last := store.whole(max, lambda *_: None)) is None:
        return
    usable = [step for step in steps if step <= last]
    best, every = best_steps(usable, evaluations_of(run), recipe.publish.metric), recipe.checkpoint.keep_every
    # The model may also be of an earlier ending, or one that the user has put there.
    is_replaced = published == record.step if recipe.publish.checkpoint == "last" else published in best
    kept = best - {published} if is_replaced else {*best, last}
    kept |= {*record.milestones, *(step for step in steps if every and step % every == 0)}
    for step in (step for step in usable if step not in kept):
        ending = "so the run can no longer be extended" if step == record.step else "which the run does not need"
        yield Dispensable(store.path(step), f"the checkpoint of step {step}, {ending}")


def _published_step(run: RunFolder) -> int | None:
    """That of the run's own model, if it is whole. Its owner may well have edited the card."""
    with suppress(Damaged):
        if run.model.is_dir() and (receipt := read_receipt(run.model)):
            verify_files(run.model, {name: file for name, file in receipt.files.items() if name != "README.md"})
            return receipt.step
    return None
