"""Runs parts and tests in processes of their own, each under its time limit and all within a budget."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu_check.results import FAILED, PASSED, WAITING, Results, describe
from gpu.processes.supervisor import Supervised
from gpu.processes.variables import python_module

TESTS = "tests"
# A file beside the working folder of pytest, with the name of the test that is running.
RUNNING = "running"
SETTINGS_VARIABLE = "GPU_CHECK"
# pytest needs about this long to collect the tests and finish one.
_TESTS_USUAL_SECONDS = 45
_LOGS_KEPT, _LOG_BYTES = 30, 8000


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    """It adds its own result."""
    limit: float


class Runner:
    def __init__(self, results: Results, scratch: Path, budget: float, env: dict, only: Sequence[str] = ()):
        self._results, self._scratch, self._env, self._only = results, scratch, env, only
        self._budget, self._deadline = budget, time.monotonic() + budget
        self._shown = results.latest()
        self._begun: set[str] = set()

    def is_due(self, name: str) -> bool:
        return self._results.status(name) == WAITING and is_chosen(name, self._only)

    def has_time_for(self, seconds: float) -> bool:
        """If not, a shorter part uses the time. A part that is longer than the whole budget is still tried first."""
        return self._deadline - time.monotonic() > min(seconds, 0.8 * self._budget)

    def run(self, part: Part) -> None:
        print(f"Running {part.name}, for at most {part.limit:.0f} s.", flush=True)
        self._supervise(part.command, {"": part.limit}, lambda _: part.name)

    def run_tests(self, arguments: Sequence[str], limits: dict[str, float]) -> None:
        """All in one process, for the fixtures that they share. After a crash or a hang, a new one goes on.

        `limits` has the seconds for a test by a text in its name.
        """
        command = [*python_module("pytest"), "-p", "benchmarks.gpu_check.recorder", "-p", "no:cacheprovider"]
        command += ["--basetemp=tmp", "-o", "tmp_path_retention_policy=none", "-o", "timeout=0", "-q", *arguments]

        def running(folder):
            with suppress(FileNotFoundError):
                return (folder / RUNNING).read_text()
            return None

        if self._results.status(TESTS) == PASSED:
            if not any(name.partition("::")[1] and self.is_due(name) for name in self._results.latest()):
                return
            self._results.queue([TESTS])  # Each process collects the tests anew.
        if self._results.status(TESTS) == WAITING and self.has_time_for(_TESTS_USUAL_SECONDS):
            print("Running tests.", flush=True)
            if self._supervise(command, limits, lambda folder: running(folder) or TESTS):
                self.run_tests(arguments, limits)

    def show_news(self) -> None:
        latest = self._results.latest()
        for name, result in latest.items():
            if result["status"] != WAITING and result != self._shown.get(name):
                print(describe(result), flush=True)
        self._shown = latest

    def _supervise(self, command: Sequence[str], limits: dict[str, float], current: Callable[[Path], str]) -> bool:
        """`current` names what the process is at, and each name has its limit. False if the budget ended it."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        name, began, is_late = current(folder), time.monotonic(), False
        with self._results.log.open("a") as log:
            log.write(f"\n===== {name} on {self._results.machine['card']} =====\n")
        settings = {"results": str(self._results.folder), "machine": self._results.machine, "only": self._only}
        env = self._env | {SETTINGS_VARIABLE: json.dumps(settings)}
        # The supervisor removes the working folder at once, and the name of a test that crashed must outlive that.
        (work := folder / "work").mkdir()
        try:
            with closing(Supervised(command, env=env, log=self._results.log, scratch=work)) as process:
                while process.is_running() and not is_late:
                    self._begun.add(name)
                    if time.monotonic() > self._deadline:
                        self._keep_logs(work)
                        self._cut_off(name, time.monotonic() - began)
                        return False
                    time.sleep(0.2)
                    self.show_news()
                    if (now := current(folder)) != name:
                        name, began = now, time.monotonic()
                    limit = next(seconds for text, seconds in limits.items() if text in name)
                    is_late = time.monotonic() > began + limit
                if is_late:
                    self._keep_logs(work)
            name = name if is_late else current(folder)
            if self._results.status(name) == WAITING:
                cause = f"It was killed at its limit of {limit:.0f} s" if is_late else "Its process ended early"
                self._results.add(name, FAILED, f"{cause}. See output.log.", time.monotonic() - began)
            return True
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            self.show_news()

    def _cut_off(self, name: str, seconds: float) -> None:
        # A test that had the whole call would come first in every later one too, and block the rest.
        if "::" in name and self._begun <= {TESTS, name} and self._results.status(name) == WAITING:
            cause = f"It came first, and still outlasted the call's {self._budget:.0f} s."
            self._results.add(name, FAILED, f"{cause} See output.log, or use --again with more --seconds.", seconds)
        else:
            print(f"The time is spent. {name} starts again in the next call.", flush=True)

    def _keep_logs(self, work: Path) -> None:
        """Before the supervisor closes, since that removes them."""
        with self._results.log.open("a") as log:
            log.write(log_tails(work))


def log_tails(folder: Path) -> str:
    """The ends of the newest logs below a folder, whose processes may still be writing and removing files."""
    tails = []
    for log in (Path(parent, name) for parent, _, names in os.walk(folder) for name in names if name.endswith(".log")):
        with suppress(OSError):
            if log.is_file() and (stat := log.stat()).st_size:
                with log.open("rb") as file:
                    file.seek(max(stat.st_size - _LOG_BYTES, 0))
                    tail = file.read(_LOG_BYTES).decode(errors="replace")
                tails.append((stat.st_mtime, f"\n----- The end of {log.relative_to(folder)} -----\n{tail}\n"))
    return "".join(text for _, text in sorted(tails)[-_LOGS_KEPT:])


def is_chosen(name: str, texts: Sequence[str]) -> bool:
    return not texts or any(text in name for text in texts)


def results_of_the_caller() -> tuple[Results, list[str]]:
    """In a process that the runner has started: where results go, and the texts that choose among the tests."""
    settings = json.loads(os.environ[SETTINGS_VARIABLE])
    return Results(Path(settings["results"]), settings["machine"]), settings["only"]
