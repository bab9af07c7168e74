from contextlib import nullcontext
from pathlib import Path

from checkpoints.cleaning import dispensable, size_of
from checkpoints.files import remove_folder, writing_to
from checkpoints.run_folder import RunFolder
from flows.terminal import say
from grpo.units import size


def main(runs: list[Path], deletes: bool, keeps_last: bool) -> None:
    folders, total = [RunFolder(run) for run in dict.fromkeys(run.resolve() for run in runs)], 0
    for folder in folders:
        folder.require_record()
    for folder in folders:
        if folder.is_in_use():
            say(f"{folder.path} is in use, and is left alone.")
            continue
        with folder.locked() if deletes else nullcontext():
            for path, loss in [*dispensable(folder, keeps_last=keeps_last)]:
                total += (freed := size_of(path, only_own=True))
                say(f"{size(freed):>9}  {path}: {loss}")
                if deletes:
                    with writing_to(path):
                        remove_folder(path)
                    folder.note("cleaned", f"Deleted {path.relative_to(folder.path)}.")
    if deletes or not total:
        say(f"Freed {size(total)}." if total else "There is nothing to free.")
    else:
        say(f"That would free {size(total)}. Nothing was deleted: add --yes to do so.")
