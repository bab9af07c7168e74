"""Starts a follower for each tracker of a run, and gives them a short while to finish."""

import tempfile
import time
from contextlib import suppress
from pathlib import Path

from checkpoints.files import require_held, write_whole
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import child_environment, python_module
from grpo.clock import awake
from grpo.errors import Paused, RunCancelled
from tasks.run import Run
from tasks.trackers.backends import Ending
from tasks.trackers.follower import RECIPE, TROUBLE

FINISH_SECONDS = 60
_INTERRUPTED_SECONDS = 5


class Followers:
    def __init__(self, run: Run) -> None:
        self._run, self._reported = run, set[str]()
        self._receipts = tempfile.TemporaryDirectory(prefix="grpoflow-trackers-")
        self._processes: dict[str, tuple[Supervised, Path]] = {}
        for name in run.recipe.track.chosen:
            scratch = Path(tempfile.mkdtemp(prefix=f"grpoflow-{name}-"))
            # The one in force. That in the record of a finished run may name a tracker by a relative path.
            recipe = run.recipe.redacted().model_copy(update={"track": run.recipe.track})
            write_whole(scratch / RECIPE, recipe.model_dump_json(), private=True)
            places = run.folder.path, self._receipt(name), run.inputs.workdir
            command = [*python_module("tasks.trackers.follower"), name, *map(str, places)]
            process = Supervised(command, env=child_environment(), log=self._log(name), scratch=scratch)
            self._processes[name] = process, scratch

    def report_trouble(self) -> None:
        for name, (_, scratch) in self._processes.items():
            if name not in self._reported:
                with suppress(FileNotFoundError):
                    cause = (scratch / TROUBLE).read_text(encoding="utf-8").partition("\n")[0][:300]
                    self._reported.add(name)
                    self._run.log.warn(f"`track.{name}` is not getting the metrics, and is tried again. {cause}")

    def finish(self, error: BaseException | None) -> None:
        is_interrupt = error is not None and not isinstance(error, Exception)
        deadline = awake() + (_INTERRUPTED_SECONDS if is_interrupt else FINISH_SECONDS)
        try:
            require_held(self._run.folder.path)  # They write there too.
            for _, scratch in self._processes.values():
                with suppress(OSError):
                    (scratch / _ending(error)).touch()
            while any(process.is_running() for process, _ in self._processes.values()) and awake() < deadline:
                time.sleep(0.05)
        finally:
            for process, _ in self._processes.values():
                process.close()
        with self._receipts:
            behind = [name for name in self._processes if not self._receipt(name).exists()]
        for name in behind:
            advice = f"See {self._log(name)}. The same command again sends the rest."
            self._run.log.warn(f"`track.{name}` has not got all the metrics. {advice}")

    def _receipt(self, name: str) -> Path:
        return Path(self._receipts.name, name)

    def _log(self, name: str) -> Path:
        return self._run.folder.logs / f"{name}.log"


def _ending(error: BaseException | None) -> Ending:
    if error is None:
        return "completed"
    if isinstance(error, Paused):
        return "paused"
    return "failed" if isinstance(error, Exception) and not isinstance(error, RunCancelled) else "cancelled"
