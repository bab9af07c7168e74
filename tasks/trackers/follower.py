"""A process that copies metrics.jsonl to one tracker. However that hangs or fails, the run does not wait for it.

It talks with the flow through files in the folder that it is started in.
"""

import os
import sys
import time
import traceback
import zlib
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from checkpoints.files import write_whole
from checkpoints.run_folder import RunFolder
from grpo.config.recipe import Recipe
from grpo.config.redaction import scrubbed
from tasks.trackers.backends import TRACKERS, Ending, Tracker

RECIPE, TROUBLE = "recipe.json", "trouble"
_POLL_SECONDS, _RETRY_SECONDS = 3, 30


class Bookmark(BaseModel):
    destination: str
    owner: str | None = None
    """The id of the run. A copy of its folder gets a run of its own in the tracker."""
    run_id: str | None = None
    arrived: list[int] = []
    """A checksum of each line that is known to have arrived."""


class Follower:
    def __init__(self, name: str, folder: RunFolder, recipe: Recipe) -> None:
        self._name, self._folder, self._recipe = name, folder, recipe
        self._file = folder.path / "trackers" / f"{name}.json"
        record, destination = folder.require_record(), f"{zlib.crc32(repr(getattr(recipe.track, name)).encode()):x}"
        self._bookmark = Bookmark(destination=destination, owner=record.id)
        if self._file.exists():
            earlier = Bookmark.model_validate_json(self._file.read_bytes())
            is_ours = earlier.owner == record.id if earlier.owner else not record.copied_from
            if is_ours and earlier.destination == destination:
                self._bookmark = earlier.model_copy(update={"owner": record.id})
        self._tracker: Tracker | None = None
        self._sent = self._bookmark.arrived

    def catch_up(self) -> None:
        lines = self._folder.metrics.read()
        if self._tracker and self._sent and not self._folder.metrics.path.exists():  # The run writes it again.
            return
        sums = [zlib.crc32(repr(line).encode()) for line in lines]
        same = next((at for at, pair in enumerate(zip(sums, self._sent, strict=False)) if pair[0] != pair[1]), None)
        same = min(len(sums), len(self._sent)) if same is None else same
        if self._tracker and same < len(self._sent):  # The run has gone back.
            self.close("completed")
        if self._tracker is None:
            first_step = lines[same - 1]["step"] + 1 if same else 0
            self._tracker = TRACKERS[self._name](self._folder, self._recipe, self._bookmark.run_id, first_step)
            if self._tracker.run_id != self._bookmark.run_id:  # The earlier one was deleted there.
                same = 0
            self._bookmark.run_id, self._bookmark.arrived = self._tracker.run_id, sums[:same]
            self._sent = sums[:same]
            write_whole(self._file, self._bookmark.model_dump_json())
        steps = {
            line["step"]: {key: float(value) for key, value in line.items() if key != "step" and value is not None}
            for line in lines[same:]
        }
        try:
            if steps:
                self._tracker.send(steps)
        except Exception:
            if self._tracker.sends_at_once:  # It holds nothing back, so the next try can begin afresh.
                self._tracker = None
            raise
        self._sent = sums
        if steps and self._tracker.sends_at_once:
            self._keep_place()

    def close(self, ending: Ending) -> None:
        assert self._tracker
        tracker, self._tracker = self._tracker, None
        tracker.close(ending)
        self._keep_place()

    def _keep_place(self) -> None:
        self._bookmark.arrived = self._sent
        write_whole(self._file, self._bookmark.model_dump_json())


def main(name: str, folder: RunFolder, done: Path, workdir: Path) -> None:
    mailbox = Path.cwd()
    recipe = Recipe.model_validate_json((mailbox / RECIPE).read_bytes())
    os.chdir(workdir)  # Where a script would run, and `wandb offline` leaves its setting.

    def ending() -> Ending | None:
        return next((name for name in get_args(Ending) if (mailbox / name).exists()), None)

    follower = Follower(name, folder, recipe)
    while True:
        end, pause = ending(), _POLL_SECONDS
        try:
            follower.catch_up()
            if end:
                follower.close(end)
                done.touch()
        except Exception as error:
            print(scrubbed(traceback.format_exc(), recipe.secrets), file=sys.stderr)
            write_whole(mailbox / TROUBLE, scrubbed(f"{type(error).__name__}: {error}", recipe.secrets))
            pause = _RETRY_SECONDS
        if end:
            return
        deadline = time.monotonic() + pause
        while time.monotonic() < deadline and not ending():
            time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1], RunFolder(Path(sys.argv[2])), Path(sys.argv[3]), Path(sys.argv[4]))
