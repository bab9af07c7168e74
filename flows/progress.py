"""The progress bar. It only reads the run folder, so the flow knows nothing of it."""

import statistics
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from checkpoints.lines import JsonLines, Line
from checkpoints.run_folder import STOPS, RunFolder
from flows.terminal import printable
from grpo.algorithm.evaluations import Evaluation, progress_in_words
from grpo.errors import PermanentError
from grpo.units import duration

_POLL_SECONDS = 0.5
_RECENT_STEPS = 10


@contextmanager
def showing_progress(folder: RunFolder, steps: int, terminal: TextIO) -> Iterator[None]:
    """A bar on a terminal, and else a line whenever there are new steps."""
    console = Console(file=terminal, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (SpinnerColumn(), BarColumn(24), MofNCompleteColumn(), TextColumn("{task.description}"))
    with Progress(
        *columns,
        console=console,
        refresh_per_second=2,
        redirect_stdout=False,
        redirect_stderr=False,
        transient=True,
        disable=not console.is_terminal,
    ) as bar:
        watcher = _Watcher(folder, steps, bar)
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_POLL_SECONDS):
                watcher.look()

        thread = threading.Thread(target=watch, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            watcher.look()


class _Watcher:
    def __init__(self, folder: RunFolder, steps: int, bar: Progress) -> None:
        self._folder, self._steps, self._bar = folder, steps, bar
        self._is_starting, self._told = True, set[str]()
        self._earlier_record = folder.read_record()
        """A run that was killed has left one that says that it is running."""
        self._metrics, self._events = _Tail(folder.metrics), _Tail(folder.events)
        self._task = bar.add_task("starting workers", total=steps, completed=self._step())

    def look(self) -> None:
        with suppress(OSError, PermanentError):  # The run itself will report a folder that cannot be read.
            # The command itself says why the run has stopped.
            for event in (event for event in self._events.new_lines() if event["event"] not in STOPS):
                prefix = f"`{event['stage']}` had a fault: " if event["event"] == "fault" else ""
                self._bar.console.print(printable(prefix + event["message"]))
            if new := self._metrics.new_lines():
                self._show(new)
            self._tell_how_it_starts()

    def _tell_how_it_starts(self) -> None:
        """On a slow machine, minutes can pass before the first step."""
        record = self._folder.read_record() if self._is_starting else None
        if record is None or record == self._earlier_record or record.state != "running":
            return
        is_new = bool(record.workers) and self._earlier_record is None  # Else the commits may be old ones.
        if is_new and self._folder.rollouts.steps_with_commits():
            phase, self._is_starting = "Training has begun.", False
        elif is_new and self._folder.evaluations.steps_with_commits():
            phase = "Evaluating the model."
        else:
            phase = "Loading the model." if record.workers else "Starting the workers."
        if phase not in self._told:
            self._told.add(phase)
            self._bar.console.print(phase)

    def _show(self, new: list[Line]) -> None:
        for one in (Evaluation.of_line(line) for line in new if "eval/series" in line):
            self._bar.console.print(f"step {one.step}/{self._steps}  {one.name} {one.measure} {one.result}")
        self._is_starting &= not new[-1]["step"]
        trained = [line for line in self._metrics.recent if progress_in_words(line)]
        if not trained:
            self._bar.update(self._task, description="first step")
            return
        left = statistics.median(line.get("time/step", 0) for line in trained) * (self._steps - self._step())
        text = f"{progress_in_words(trained[-1])}  " + (f"{duration(left)} left" if left else "finishing")
        self._bar.update(self._task, completed=self._step(), description=text)
        if self._bar.disable:
            self._bar.console.print(f"step {self._step()}/{self._steps}  {text}")

    def _step(self) -> int:
        return int(self._metrics.recent[-1]["step"]) if self._metrics.recent else 0


class _Tail:
    def __init__(self, file: JsonLines) -> None:
        self._file, self._inode, self._position = file, 0, 0
        self.recent: deque[Line] = deque(maxlen=_RECENT_STEPS)
        with suppress(PermanentError):  # The run itself will report it.
            self.new_lines()

    def new_lines(self) -> list[Line]:
        if not self._file.path.exists():
            return []
        known, self._inode = self._inode, self._file.path.stat().st_ino
        is_rewritten = known not in (0, self._inode)  # The run has gone back, and its lines are not news.
        if is_rewritten:
            self._position = 0
            self.recent.clear()
        lines, self._position = self._file.read_from(self._position)
        self.recent.extend(lines)
        return [] if is_rewritten else lines
