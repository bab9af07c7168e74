"""How much a run folder holds, and what of that it can do without."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from checkpoints.files import verify_files
from checkpoints.history import evaluations_of
from checkpoints.publishing.receipt import read_receipt
from checkpoints.retention import steps_to_keep
from checkpoints.run_folder import RunFolder
from grpo.config.recipe import Checkpoint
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
    settings, evaluations, steps = record.recipe.checkpoint, evaluations_of(run), store.steps()
    published = _published_step(run) if record.state == "completed" and not keeps_last else None
    if published is not None and published != record.step:
        published = published if record.recipe.publish.checkpoint == "best" else None  # It is of an earlier ending.
    last = record.step if published else store.whole(max, lambda *_: None)
    if last is None:
        return
    fewest = Checkpoint(every=settings.every, keep=1, keep_every=settings.keep_every)
    usable = [step for step in steps if step <= last]
    kept = steps_to_keep(usable, fewest, evaluations, record.milestones, record.recipe.publish.metric)
    if published:
        lasting = {
            *record.milestones,
            *(step for step in steps if settings.keep_every and not step % settings.keep_every),
        }
        kept = lasting | (kept - {last, published})  # The best stays, unless it is the model.
    for step in (step for step in usable if step not in kept):
        ending = "so the run can no longer be extended" if step == last else "which is neither the newest nor needed"
        yield Dispensable(store.path(step), f"the checkpoint of step {step}, {ending}")


def _published_step(run: RunFolder) -> int | None:
    """That of the run's own model, if it is whole."""
    with suppress(Damaged):
        if run.model.is_dir() and (receipt := read_receipt(run.model)):
            verify_files(
                run.model, {name: file for name, file in receipt.files.items() if name.endswith(".safetensors")}
            )
            return receipt.step
    return None
