"""Runs a program in the sandbox: alone, or with tests that call it from a second sandbox."""

import functools
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass

from grpo.sandbox.bubblewrap import unavailable
from grpo.sandbox.process import Limits, Result, Sandboxed, wait_for

_USUAL = Limits()


@dataclass(frozen=True)
class UnitTests:
    tests: Sequence[str]
    """Python code that raises if the program is wrong. Each also has its `check` or `test_` functions called."""
    setup: str = ""
    """Runs before them."""
    stub: str = ""
    """Code that the task has given. Both the program and the tests start from it."""
    names: Sequence[str] = ()
    """What the program is to define, and the tests take from it even if a built-in or the stub has that name."""
    entry_point: str | None = None
    """The one of those that `check` is called with."""


def run(source: str, stdin: str = "", limits: Limits = _USUAL, *, echoes: bool = False) -> Result:
    """As a script. With `echoes`, the value of an expression on its last line is printed, as in a notebook."""

    def attempt() -> list[Result]:
        with closing(Sandboxed({"role": "script", "source": source, "echoes": echoes}, limits, stdin)) as script:
            wait_for([script])
            return [script.result()]

    return _again_if_killed(attempt)[0]


def run_tests(source: str, tests: UnitTests, limits: Limits = _USUAL) -> tuple[float, str | None]:
    """The share of the tests that pass, and the limit that stopped the program. Raises `ValueError` for bad tests."""

    def attempt() -> list[Result]:
        with ExitStack() as running:
            (from_tests, to_program), (from_program, to_tests) = pipes = os.pipe(), os.pipe()
            jobs = (
                ({"role": "program", "source": source, "stub": tests.stub}, (from_tests, to_tests)),
                ({"role": "tests"} | asdict(tests), (from_program, to_program)),
            )
            try:
                both = [running.enter_context(closing(Sandboxed(job, limits, pipes=own))) for job, own in jobs]
            finally:
                for descriptor in (*pipes[0], *pipes[1]):
                    os.close(descriptor)
            wait_for(both)
            return [process.result() for process in both]

    program, judge = _again_if_killed(attempt)
    report = judge.stdout.splitlines()
    if flaw := next((line for line in report if line.startswith("broken ")), None):
        raise ValueError(flaw.removeprefix("broken "))
    if not report:
        raise ValueError(f"its tests did not start: {judge.stderr[-300:] or judge.limit or judge.status}")
    return report.count("passed") / int(report[0]), program.limit or judge.limit


@functools.cache
def require_sandbox() -> None:
    """Raises `SandboxUnavailable`."""
    if (result := run("print(6 * 7)")).stdout != "42\n":
        raise unavailable(result.stderr[-500:] or "a trivial program did not end in time")


def _again_if_killed(attempt: Callable[[], list[Result]]) -> list[Result]:
    """A program cannot send SIGKILL to itself here. It came from outside, and must not change a score."""
    results = attempt()
    return attempt() if any(one.status == 128 + signal.SIGKILL and not one.limit for one in results) else results
